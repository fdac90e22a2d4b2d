/* The files that a matrix was read from, as they were then: so that a reload can skip it, and so that a file
 * rewritten during the load is noticed. Load threads. Starts zeroed; its maker frees it.
 * A file that is being written is STATUS_TIMEOUT, since a later try may succeed. */
#ifndef DAEMON_LOADER_INPUT_FILES_H
#define DAEMON_LOADER_INPUT_FILES_H

#include <sys/stat.h>

#include "daemon/loader/progress.h"

struct input_file {
    char *path;
    int fd;
    struct stat status;
    bool times_show_writes;
};

struct input_files {
    struct input_file *list;
    size_t count;
};

/* Opens a regular file and notes it, or finds it open already, so that one load sees one version of each
 * path. Refuses one that is known to be open for writing. If it was only just written, waits until another
 * write would show in its times. input_files_close closes `*fd`. Messages leave out the path. */
MUST_CHECK bool input_files_open(struct input_files *files, struct progress *progress, const char *path,
                                 int *fd, uint64_t *file_bytes, struct error *error);

/* Call once, when all is read. Returns the path of a file that was written to meanwhile, or NULL. */
const char *input_files_close(struct input_files *files);

/* Whether it is certain, without reading them, that every path still leads to the same content. */
bool input_files_are_unchanged(const struct input_files *files);

void input_files_free(struct input_files *files);

#endif

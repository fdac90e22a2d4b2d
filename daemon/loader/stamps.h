/* The files that a matrix was read from, as they were then: so that a reload can skip it, and so that a file
 * rewritten during the load is noticed. Loader thread. Starts zeroed; its maker frees it. */
#ifndef DAEMON_LOADER_STAMPS_H
#define DAEMON_LOADER_STAMPS_H

#include <sys/stat.h>

#include "daemon/loader/worker.h"

struct stamp {
    char *path;
    struct stat status;
};

struct stamps {
    struct stamp *files;
    size_t count;
};

/* Opens a regular file and notes it. If it was only just written, waits until another write would show in its
 * times. Messages leave out the path. */
MUST_CHECK bool stamps_open(struct stamps *stamps, struct worker *worker, const char *path, int *fd,
                            uint64_t *file_bytes, struct error *error);

/* The first path that is no longer the same file with the same size and times, or NULL. */
const char *stamps_find_changed(const struct stamps *stamps);

void stamps_free(struct stamps *stamps);

#endif

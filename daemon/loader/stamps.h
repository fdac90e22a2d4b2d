/* The files that a matrix was read from, as they were then: so that a reload can skip it, and so that a file
 * rewritten during the load is noticed. Loader thread. Starts zeroed; its maker frees it. */
#ifndef DAEMON_LOADER_STAMPS_H
#define DAEMON_LOADER_STAMPS_H

#include <sys/stat.h>

#include "daemon/loader/worker.h"

struct stamp {
    char *path;
    int fd;
    struct stat status;
};

struct stamps {
    struct stamp *files;
    size_t count;
};

/* Opens a regular file and notes it, or finds it open already, so that one load sees one version of each
 * path. Refuses one that is known to be open for writing. If it was only just written, waits until another
 * write would show in its times. `*fd` stays the stamps' own. Messages leave out the path. */
MUST_CHECK bool stamps_open(struct stamps *stamps, struct worker *worker, const char *path, int *fd,
                            uint64_t *file_bytes, struct error *error);

/* Call once, when all is read. Returns the path of a file that was written to meanwhile, or NULL. */
const char *stamps_close(struct stamps *stamps);

/* Whether every path still leads to the same file, with the same size and times. */
bool stamps_are_current(const struct stamps *stamps);

void stamps_free(struct stamps *stamps);

#endif

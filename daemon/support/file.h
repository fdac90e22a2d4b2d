/* Paths, and small files read whole. Any thread that may wait for the disk. Messages leave out the path. */
#ifndef DAEMON_SUPPORT_FILE_H
#define DAEMON_SUPPORT_FILE_H

#include <limits.h>

#include "proto/status.h"

/* The folder that holds `path`, with its last slash; empty for the working directory. */
void file_folder(const char *path, char folder[PATH_MAX]);

/* `path` as seen from a `folder` that file_folder gave, or that is NULL. */
MUST_CHECK bool file_resolve(const char *folder, const char *path, char resolved[PATH_MAX],
                             struct error *error);

/* Opens for reading. Does not wait for a pipe to get a writer. */
MUST_CHECK bool file_open(const char *path, int *fd, struct error *error);

/* Reads to the end. `*bytes`, which the caller frees, has a NUL after its `*size` bytes. */
MUST_CHECK bool file_read_all(int fd, size_t limit_bytes, char **bytes, size_t *size, struct error *error);

#endif

/* Memory that is shared with one client, and a watch that tells when the client has let go of it. */
#ifndef DAEMON_FRONT_SHM_MEMFD_H
#define DAEMON_FRONT_SHM_MEMFD_H

#include "proto/status.h"

/* Zeroed, mapped at `*memory`, and of a size that nobody can change. With `populate` its pages exist from the
 * start. The caller closes `fd` and unmaps the memory. Fails with STATUS_OVERLOADED. May block. */
MUST_CHECK bool memfd_map_new(const char *name, size_t bytes, bool populate, void **memory, int *fd,
                              struct error *error);

/* Makes `inotify_fd` report the end of the last descriptor and mapping of `fd`'s file. Gives the watch's
 * number, or -1. */
int memfd_watch(int inotify_fd, int fd);

#endif

/* Memory that is shared with one client: a sealed memfd, mapped here. Both calls may block: loader thread. */
#ifndef DAEMON_FRONT_SHM_SHARED_MEMORY_H
#define DAEMON_FRONT_SHM_SHARED_MEMORY_H

#include "proto/status.h"

/* `bytes` in whole pages, or `bytes` itself where that would overflow. Any thread. */
size_t shared_memory_round(size_t bytes);

/* Zeroed, and of a size that nobody can change. With `populate` its pages exist from the start. The caller
 * closes `fd`. Fails with STATUS_OVERLOADED. */
MUST_CHECK bool shared_memory_create(const char *name, size_t bytes, bool populate, void **memory, int *fd,
                                     struct error *error);
void shared_memory_destroy(void *memory, size_t bytes);

#endif

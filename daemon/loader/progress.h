/* How far one load has come, and whether it must stop. Its load thread writes it; any thread may read it. */
#ifndef DAEMON_LOADER_PROGRESS_H
#define DAEMON_LOADER_PROGRESS_H

#include <pthread.h>

#include "daemon/loader/loader.h"

struct progress {
    const atomic_bool *cancelled;
    pthread_mutex_t mutex;
    struct load_progress shown; /* `count` is 0 while no matrix is being read */
};

/* Both fail once loads are cancelled. */
MUST_CHECK bool progress_step(struct progress *progress, struct error *error);
MUST_CHECK bool progress_pause(struct progress *progress, uint64_t pause_ns, struct error *error);

void progress_set_matrix(struct progress *progress, const char *name, size_t index, size_t count);
void progress_set_bytes(struct progress *progress, uint64_t done_bytes, uint64_t total_bytes);
struct load_progress progress_get(struct progress *progress);

#endif

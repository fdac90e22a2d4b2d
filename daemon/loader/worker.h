/* The loader's thread and its two queues: short jobs, and loads, which let jobs in at each of their steps.
 * The loader owns the worker. */
#ifndef DAEMON_LOADER_WORKER_H
#define DAEMON_LOADER_WORKER_H

#include <semaphore.h>

#include "daemon/loader/loader.h"

/* Any thread adds to it without a lock; one thread takes all at once. */
typedef struct loader_job *_Atomic job_stack;

struct worker {
    uv_thread_t thread;
    sem_t wakeups;
    job_stack jobs, loads, finished;
    atomic_bool cancelled, stopping;
    uv_async_t finished_signal;
    size_t unfinished; /* loop thread */

    uv_mutex_t progress_lock;
    struct load_progress progress; /* `count` is 0 while nothing loads */
};

/* Loop thread. `closed` gets `finished_signal` once the worker may be freed. */
MUST_CHECK bool worker_start(struct worker *worker, uv_loop_t *loop, struct error *error);
void worker_stop(struct worker *worker, uv_close_cb closed);

/* Loop thread; any thread for a job with no `done`. Never blocks. */
void worker_add_job(struct worker *worker, struct loader_job *job);
void worker_add_load(struct worker *worker, struct loader_job *load);

/* Loader thread, in a load. Both run the jobs that wait, and fail once loads are cancelled. */
MUST_CHECK bool worker_step(struct worker *worker, struct error *error);
MUST_CHECK bool worker_pause(struct worker *worker, uint64_t pause_ns, struct error *error);

/* Loader thread: what loader_progress tells. */
void worker_show_matrix(struct worker *worker, const char *name, size_t index, size_t count);
void worker_show_bytes(struct worker *worker, uint64_t done_bytes, uint64_t total_bytes);

#endif

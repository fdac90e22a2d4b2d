/* A thread that runs jobs in order, and the list on which finished jobs return to the loop thread.
 * The loader owns both. */
#ifndef DAEMON_LOADER_JOB_THREAD_H
#define DAEMON_LOADER_JOB_THREAD_H

#include <semaphore.h>

#include "daemon/loader/loader.h"

/* Any thread adds to it without a lock; one thread takes all at once. */
typedef struct loader_job *_Atomic job_stack;

struct finished_jobs {
    job_stack jobs;
    uv_async_t signal;
    size_t awaited; /* loop thread: jobs and loads whose `done` is still to come */
};

/* Loop thread. `closed` gets `signal` once the list may be freed. */
void finished_jobs_open(struct finished_jobs *finished, uv_loop_t *loop);
void finished_jobs_close(struct finished_jobs *finished, uv_close_cb closed);
/* Any thread: has the loop thread call the job's `done`. */
void finished_jobs_add(struct finished_jobs *finished, struct loader_job *job);

struct job_thread {
    const char *name; /* these two are set before the start */
    struct finished_jobs *finished;
    uv_thread_t thread;
    sem_t wakeups;
    job_stack jobs;
    atomic_bool stopping;
    struct driver_calls calls; /* each job counts as one */
};

MUST_CHECK bool job_thread_start(struct job_thread *thread, struct error *error);
void job_thread_stop(struct job_thread *thread); /* runs the jobs that wait first */

/* Loop thread; any thread for a job with no `done`, which may free itself as it runs. Never blocks. */
void job_thread_add(struct job_thread *thread, struct loader_job *job);

#endif

#include "daemon/loader/job_thread.h"

#include <pthread.h>

static void push(job_stack *stack, struct loader_job *job) {
    job->next = atomic_load(stack);
    while (!atomic_compare_exchange_weak(stack, &job->next, job)) {
    }
}

/* Oldest first. */
static struct loader_job *take_all(job_stack *stack) {
    struct loader_job *ordered = NULL;
    struct loader_job *job = atomic_exchange(stack, NULL);
    while (job) {
        struct loader_job *older = job->next;
        job->next = ordered;
        ordered = job;
        job = older;
    }
    return ordered;
}

static void report_finished(uv_async_t *signal) {
    struct finished_jobs *finished = CONTAINER_OF(signal, struct finished_jobs, signal);
    for (struct loader_job *job = take_all(&finished->jobs), *next = NULL; job; job = next) {
        next = job->next;
        finished->awaited--;
        job->done(job);
    }
}

void finished_jobs_open(struct finished_jobs *finished, uv_loop_t *loop) {
    /* This cannot fail: a loop makes the descriptor that all its async handles share when it is set up. */
    (void)uv_async_init(loop, &finished->signal, report_finished);
}

void finished_jobs_close(struct finished_jobs *finished, uv_close_cb closed) {
    report_finished(&finished->signal);
    uv_close((uv_handle_t *)&finished->signal, closed);
}

void finished_jobs_add(struct finished_jobs *finished, struct loader_job *job) {
    push(&finished->jobs, job);
    (void)uv_async_send(&finished->signal);
}

static void run_jobs(void *context) {
    struct job_thread *thread = context;
    (void)pthread_setname_np(pthread_self(), thread->name);
    for (bool last = false; !last || atomic_load(&thread->jobs);) {
        (void)sem_wait(&thread->wakeups);
        last = atomic_load(&thread->stopping);
        for (struct loader_job *job = take_all(&thread->jobs), *next = NULL; job; job = next) {
            next = job->next;
            bool reports = job->done != NULL;
            thread->calls.bytes = job->bytes;
            thread->calls.count++;
            job->run(job);
            thread->calls.count++;
            if (reports)
                finished_jobs_add(thread->finished, job);
        }
    }
}

bool job_thread_start(struct job_thread *thread, struct error *error) {
    (void)sem_init(&thread->wakeups, 0, 0);
    int result = uv_thread_create(&thread->thread, run_jobs, thread);
    return result == 0 ||
           error_set(error, STATUS_OVERLOADED, "cannot start a thread: %s", uv_strerror(result));
}

void job_thread_stop(struct job_thread *thread) {
    atomic_store(&thread->stopping, true);
    (void)sem_post(&thread->wakeups);
    (void)uv_thread_join(&thread->thread);
    (void)sem_destroy(&thread->wakeups);
}

void job_thread_add(struct job_thread *thread, struct loader_job *job) {
    if (job->done)
        thread->finished->awaited++;
    push(&thread->jobs, job);
    (void)sem_post(&thread->wakeups);
}

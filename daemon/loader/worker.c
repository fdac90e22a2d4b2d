#include "daemon/loader/worker.h"

#include <pthread.h>

#include "proto/clock.h"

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

/* Returns the next job. One with no `done` may free itself as it runs. */
static struct loader_job *run_one(struct worker *worker, struct loader_job *job) {
    struct loader_job *next = job->next;
    bool reports = job->done != NULL;
    job->run(job);
    if (reports) {
        push(&worker->finished, job);
        (void)uv_async_send(&worker->finished_signal);
    }
    return next;
}

static void run_jobs(struct worker *worker) {
    for (struct loader_job *job = take_all(&worker->jobs); job;)
        job = run_one(worker, job);
}

static void work(void *context) {
    struct worker *worker = context;
    (void)pthread_setname_np(pthread_self(), "loader");
    for (;;) {
        (void)sem_wait(&worker->wakeups);
        bool last = atomic_load(&worker->stopping);
        run_jobs(worker);
        for (struct loader_job *load = take_all(&worker->loads); load;)
            load = run_one(worker, load);
        if (last && !atomic_load(&worker->jobs))
            return;
    }
}

static void report_finished(uv_async_t *signal) {
    struct worker *worker = CONTAINER_OF(signal, struct worker, finished_signal);
    for (struct loader_job *job = take_all(&worker->finished), *next = NULL; job; job = next) {
        next = job->next;
        worker->unfinished--;
        job->done(job);
    }
}

bool worker_start(struct worker *worker, uv_loop_t *loop, struct error *error) {
    (void)sem_init(&worker->wakeups, 0, 0);
    int result = uv_mutex_init(&worker->progress_lock);
    if (result == 0)
        result = uv_thread_create(&worker->thread, work, worker);
    if (result != 0)
        return error_set(error, STATUS_OVERLOADED, "cannot start the loader thread: %s", uv_strerror(result));
    /* This cannot fail: a loop makes the descriptor that all its async handles share when it is set up. */
    (void)uv_async_init(loop, &worker->finished_signal, report_finished);
    return true;
}

void worker_stop(struct worker *worker, uv_close_cb closed) {
    atomic_store(&worker->stopping, true);
    (void)sem_post(&worker->wakeups);
    (void)uv_thread_join(&worker->thread);
    report_finished(&worker->finished_signal);
    (void)sem_destroy(&worker->wakeups);
    uv_mutex_destroy(&worker->progress_lock);
    uv_close((uv_handle_t *)&worker->finished_signal, closed);
}

static void add(struct worker *worker, job_stack *stack, struct loader_job *job) {
    if (job->done)
        worker->unfinished++;
    push(stack, job);
    (void)sem_post(&worker->wakeups);
}

void worker_add_job(struct worker *worker, struct loader_job *job) {
    add(worker, &worker->jobs, job);
}

void worker_add_load(struct worker *worker, struct loader_job *load) {
    add(worker, &worker->loads, load);
}

bool worker_step(struct worker *worker, struct error *error) {
    run_jobs(worker);
    uv_mutex_lock(&worker->progress_lock);
    worker->progress.steps++;
    uv_mutex_unlock(&worker->progress_lock);
    return !atomic_load(&worker->cancelled) || error_set(error, STATUS_UNAVAILABLE, "the daemon is stopping");
}

bool worker_pause(struct worker *worker, uint64_t pause_ns, struct error *error) {
    for (uint64_t end_ns = clock_now_ns() + pause_ns; clock_now_ns() < end_ns; uv_sleep(1)) {
        if (!worker_step(worker, error))
            return false;
    }
    return true;
}

void worker_show_matrix(struct worker *worker, const char *name, size_t index, size_t count) {
    uv_mutex_lock(&worker->progress_lock);
    struct load_progress *progress = &worker->progress;
    *progress =
        (struct load_progress){.index = (uint32_t)index, .count = (uint32_t)count, .steps = progress->steps};
    (void)snprintf(progress->matrix, sizeof progress->matrix, "%s", name);
    uv_mutex_unlock(&worker->progress_lock);
}

void worker_show_bytes(struct worker *worker, uint64_t done_bytes, uint64_t total_bytes) {
    uv_mutex_lock(&worker->progress_lock);
    worker->progress.done_bytes = done_bytes;
    worker->progress.total_bytes = total_bytes;
    uv_mutex_unlock(&worker->progress_lock);
}

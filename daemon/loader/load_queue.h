/* The load threads, and the loads that wait for one. Loads of one matrix run in the order they came, and so
 * do reloads; all others run side by side. The loader owns the queue. */
#ifndef DAEMON_LOADER_LOAD_QUEUE_H
#define DAEMON_LOADER_LOAD_QUEUE_H

#include "daemon/loader/job_thread.h"
#include "daemon/loader/progress.h"

enum { LOAD_THREADS_MAX = 16 };

struct load_thread {
    struct load_queue *queue;
    uv_thread_t thread;
    struct load *load; /* NULL while idle */
    struct progress progress;
};

struct load_queue {
    void (*run)(struct load *, struct progress *); /* these two are set before the start */
    struct finished_jobs *finished;
    atomic_bool cancelled;

    pthread_mutex_t mutex; /* over the rest */
    pthread_cond_t changed;
    struct list waiting;
    size_t unfinished; /* waiting or running */
    json_t *locked;    /* its keys are the matrices that the running reload changes */
    struct load_thread threads[LOAD_THREADS_MAX]; /* each starts when first needed */
    size_t thread_count;
    bool stopping;
};

/* Loop thread. */
MUST_CHECK bool load_queue_start(struct load_queue *queue, struct error *error);
void load_queue_stop(struct load_queue *queue);
void load_queue_add(struct load_queue *queue, struct load *load);
/* That of the running load with the most bytes to read. */
bool load_queue_progress(struct load_queue *queue, struct load_progress *progress);

/* In a reload: waits for a running put or revert of this matrix, and holds later ones back until the reload
 * ends. */
MUST_CHECK bool load_queue_lock_matrix(struct load_queue *queue, const char *name, struct error *error);

#endif

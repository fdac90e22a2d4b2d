/* A thread that runs queued work in order. Any thread may post. */
#ifndef DAEMON_TABLE_WORKER_H
#define DAEMON_TABLE_WORKER_H

#include <pthread.h>
#include <stdint.h>

#include "proto/status.h"

/* Its poster owns it, and `run` may free it. */
struct table_work {
    void (*run)(struct table_work *);
    struct table_work *next;
};

/* Starts zeroed, but for the first group, which is optional. */
struct table_worker {
    void (*tick)(struct table_worker *); /* called between pieces of work, about every `tick_ms` */
    uint64_t tick_ms;

    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t posted;
    struct table_work *first, *last;
    bool running, stopping;
};

MUST_CHECK bool table_worker_start(struct table_worker *worker, const char *name, struct error *error);
/* Runs what is queued, and joins the thread. Does nothing if it is not running. */
void table_worker_stop(struct table_worker *worker);

/* False, and the work will not run, once the worker is stopping. */
bool table_worker_post(struct table_worker *worker, struct table_work *work);
/* For the worker's own thread: takes the next piece of work out of the queue, if it is wanted. */
struct table_work *table_worker_take_if(struct table_worker *worker,
                                        bool (*is_wanted)(const struct table_work *));

#endif

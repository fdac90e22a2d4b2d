#include "daemon/table/worker.h"

#include <signal.h>
#include <string.h>

#include "proto/clock.h"

enum { NS_PER_MS = 1000 * 1000, NS_PER_S = 1000 * NS_PER_MS };

static struct table_work *take_first(struct table_worker *worker) {
    struct table_work *work = worker->first;
    worker->first = work->next;
    return work;
}

static void *run_thread(void *argument) {
    struct table_worker *worker = argument;
    uint64_t tick_ns = clock_now_ns() + worker->tick_ms * NS_PER_MS;
    pthread_mutex_lock(&worker->lock);
    while (worker->first != NULL || !worker->stopping) {
        if (worker->tick_ms != 0 && clock_now_ns() >= tick_ns) {
            pthread_mutex_unlock(&worker->lock);
            worker->tick(worker);
            tick_ns = clock_now_ns() + worker->tick_ms * NS_PER_MS;
            pthread_mutex_lock(&worker->lock);
        } else if (worker->first != NULL) {
            struct table_work *work = take_first(worker);
            pthread_mutex_unlock(&worker->lock);
            work->run(work);
            pthread_mutex_lock(&worker->lock);
        } else if (worker->tick_ms != 0) {
            struct timespec until = {(time_t)(tick_ns / NS_PER_S), (long)(tick_ns % NS_PER_S)};
            pthread_cond_clockwait(&worker->posted, &worker->lock, CLOCK_MONOTONIC, &until);
        } else {
            pthread_cond_wait(&worker->posted, &worker->lock);
        }
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

bool table_worker_start(struct table_worker *worker, const char *name, struct error *error) {
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->posted, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    sigset_t signals;
    sigfillset(&signals);
    pthread_attr_setsigmask_np(&attributes, &signals);
    int failure = pthread_create(&worker->thread, &attributes, run_thread, worker);
    pthread_attr_destroy(&attributes);
    if (failure != 0)
        return error_set(error, STATUS_OVERLOADED, "cannot start a thread: %s", strerror(failure));
    pthread_setname_np(worker->thread, name);
    return worker->running = true;
}

void table_worker_stop(struct table_worker *worker) {
    if (!worker->running)
        return;
    pthread_mutex_lock(&worker->lock);
    worker->stopping = true;
    pthread_cond_signal(&worker->posted);
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->thread, NULL);
    worker->running = false;
}

bool table_worker_post(struct table_worker *worker, struct table_work *work) {
    pthread_mutex_lock(&worker->lock);
    bool open = !worker->stopping;
    if (open) {
        work->next = NULL;
        *(worker->first != NULL ? &worker->last->next : &worker->first) = work;
        worker->last = work;
        pthread_cond_signal(&worker->posted);
    }
    pthread_mutex_unlock(&worker->lock);
    return open;
}

struct table_work *table_worker_take_if(struct table_worker *worker,
                                        bool (*is_wanted)(const struct table_work *)) {
    pthread_mutex_lock(&worker->lock);
    struct table_work *work = worker->first != NULL && is_wanted(worker->first) ? take_first(worker) : NULL;
    pthread_mutex_unlock(&worker->lock);
    return work;
}

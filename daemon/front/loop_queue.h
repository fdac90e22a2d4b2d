/* Carries tasks from any thread to the loop thread, and keeps that thread spinning for spin_us after a
 * request. While it spins, posting makes no system call. Loop thread only, but for loop_queue_post. */
#ifndef DAEMON_FRONT_LOOP_QUEUE_H
#define DAEMON_FRONT_LOOP_QUEUE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <uv.h>

/* Embedded in whatever is posted. */
struct loop_task {
    void (*run)(struct loop_task *); /* may free the task */
    struct loop_task *next;          /* the queue's own */
};

struct loop_queue {
    _Alignas(64) _Atomic(struct loop_task *) newest;
    /* A poster pushes and then reads this; the loop clears it and then looks for tasks. Both are
     * sequentially consistent, so at least one of them sees the other and no task is left waiting. */
    atomic_bool spinning;
    _Alignas(64) uv_async_t wakeup;
    uv_idle_t spin; /* while it is active, libuv polls without sleeping */
    int64_t spin_us;
    uint64_t awake_until_ns;
};

void loop_queue_open(struct loop_queue *queue, uv_loop_t *loop, int64_t spin_us);
/* Runs what is left. Every thread that posts must have been joined. */
void loop_queue_close(struct loop_queue *queue);

/* Lock-free. One thread's tasks run in the order posted. */
void loop_queue_post(struct loop_queue *queue, struct loop_task *task);

/* A request has come or been answered: spin for spin_us from now. */
void loop_queue_stay_awake(struct loop_queue *queue, uint64_t now_ns);

#endif

#include "daemon/front/loop_queue.h"

#include "proto/clock.h"

/* Tasks that a task posts, such as "now flush this connection", run in the same turn. */
enum { ROUNDS_PER_TURN = 2 };

static bool run_round(struct loop_queue *queue) {
    if (atomic_load(&queue->newest) == NULL)
        return false;
    struct loop_task *oldest = NULL;
    for (struct loop_task *task = atomic_exchange(&queue->newest, NULL), *next; task != NULL; task = next) {
        next = task->next;
        task->next = oldest;
        oldest = task;
    }
    for (struct loop_task *next; oldest != NULL; oldest = next) {
        next = oldest->next;
        oldest->run(oldest);
    }
    return true;
}

static bool run_tasks(struct loop_queue *queue) {
    int rounds = 0;
    while (rounds < ROUNDS_PER_TURN && run_round(queue))
        rounds++;
    return rounds > 0;
}

static void on_wakeup(uv_async_t *wakeup) {
    run_tasks(wakeup->data);
}

static void on_spin(uv_idle_t *spin) {
    struct loop_queue *queue = spin->data;
    if (run_tasks(queue))
        return;
    if (clock_now_ns() < queue->awake_until_ns) {
        clock_spin_once();
        return;
    }
    uv_idle_stop(spin);
    atomic_store(&queue->spinning, false);
    if (atomic_load(&queue->newest) != NULL)
        uv_async_send(&queue->wakeup);
}

void loop_queue_open(struct loop_queue *queue, uv_loop_t *loop, int64_t spin_us) {
    *queue = (struct loop_queue){.spin_us = spin_us};
    /* This cannot fail: a loop makes the descriptor that all its async handles share when it is set up. */
    (void)uv_async_init(loop, &queue->wakeup, on_wakeup);
    uv_idle_init(loop, &queue->spin);
    queue->wakeup.data = queue->spin.data = queue;
}

void loop_queue_close(struct loop_queue *queue) {
    while (run_round(queue))
        continue;
    uv_close((uv_handle_t *)&queue->wakeup, NULL);
    uv_close((uv_handle_t *)&queue->spin, NULL);
}

void loop_queue_post(struct loop_queue *queue, struct loop_task *task) {
    struct loop_task *newest = atomic_load_explicit(&queue->newest, memory_order_relaxed);
    do
        task->next = newest;
    while (!atomic_compare_exchange_weak(&queue->newest, &newest, task));
    if (!atomic_load(&queue->spinning))
        uv_async_send(&queue->wakeup);
}

void loop_queue_stay_awake(struct loop_queue *queue, uint64_t now_ns) {
    if (queue->spin_us == 0)
        return;
    queue->awake_until_ns = queue->spin_us < 0 ? UINT64_MAX : now_ns + (uint64_t)queue->spin_us * 1000;
    if (!uv_is_active((uv_handle_t *)&queue->spin)) {
        atomic_store(&queue->spinning, true);
        uv_idle_start(&queue->spin, on_spin);
    }
}

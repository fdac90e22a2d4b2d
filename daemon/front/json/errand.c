#include "daemon/front/json/errand.h"

#include "proto/attributes.h"

enum { RUNNING_MAX = 4 }; /* main.c counts them into libuv's pool */

static void run_on_worker(uv_work_t *work) {
    struct errand *errand = CONTAINER_OF(work, struct errand, work);
    errand->run(errand);
}

static void on_finished(uv_work_t *work, int status);

static void run_next(struct errand_queue *queue, uv_loop_t *loop) {
    if (queue->waiting.first == NULL || queue->running == RUNNING_MAX)
        return;
    struct errand *errand = CONTAINER_OF(queue->waiting.first, struct errand, in_queue);
    list_remove(&queue->waiting, &errand->in_queue);
    queue->running++;
    (void)uv_queue_work(loop, &errand->work, run_on_worker, on_finished);
}

static void on_finished(uv_work_t *work, int status) {
    (void)status;
    struct errand *errand = CONTAINER_OF(work, struct errand, work);
    errand->queue->running--;
    run_next(errand->queue, work->loop);
    errand->done(errand);
}

void errand_start(struct errand *errand, struct errand_queue *queue, uv_loop_t *loop,
                  void (*run)(struct errand *), void (*done)(struct errand *)) {
    *errand = (struct errand){.run = run, .done = done, .queue = queue};
    list_append(&queue->waiting, &errand->in_queue);
    run_next(queue, loop);
}

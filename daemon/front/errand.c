#include "daemon/front/errand.h"

#include "proto/attributes.h"

static void run_on_worker(uv_work_t *work) {
    struct errand *errand = CONTAINER_OF(work, struct errand, work);
    errand->run(errand);
}

static void on_finished(uv_work_t *work, int status);

static void run_next(struct errand_queue *queue) {
    if (queue->waiting.first == NULL || queue->running == queue->running_max)
        return;
    struct errand *errand = CONTAINER_OF(queue->waiting.first, struct errand, in_queue);
    list_remove(&queue->waiting, &errand->in_queue);
    queue->running++;
    (void)uv_queue_work(queue->loop, &errand->work, run_on_worker, on_finished);
}

static void on_finished(uv_work_t *work, int status) {
    (void)status;
    struct errand *errand = CONTAINER_OF(work, struct errand, work);
    errand->queue->running--;
    run_next(errand->queue);
    errand->done(errand);
}

void errand_start(struct errand *errand, struct errand_queue *queue, void (*run)(struct errand *),
                  void (*done)(struct errand *)) {
    *errand = (struct errand){.run = run, .done = done, .queue = queue};
    list_append(&queue->waiting, &errand->in_queue);
    run_next(queue);
}

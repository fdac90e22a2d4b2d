#include "daemon/front/work_queue.h"

#include "proto/attributes.h"

static void run_on_worker(uv_work_t *work) {
    struct work_item *item = CONTAINER_OF(work, struct work_item, work);
    item->run(item);
}

static void on_finished(uv_work_t *work, int status);

static void run_next(struct work_queue *queue) {
    if (queue->waiting.first == NULL || queue->running == queue->running_max)
        return;
    struct work_item *item = CONTAINER_OF(queue->waiting.first, struct work_item, in_queue);
    list_remove(&queue->waiting, &item->in_queue);
    queue->running++;
    (void)uv_queue_work(queue->loop, &item->work, run_on_worker, on_finished);
}

static void on_finished(uv_work_t *work, int status) {
    (void)status;
    struct work_item *item = CONTAINER_OF(work, struct work_item, work);
    item->queue->running--;
    run_next(item->queue);
    item->done(item);
}

void work_start(struct work_item *item, struct work_queue *queue, void (*run)(struct work_item *),
                void (*done)(struct work_item *)) {
    *item = (struct work_item){.run = run, .done = done, .queue = queue};
    list_append(&queue->waiting, &item->in_queue);
    run_next(queue);
}

#include "daemon/front/supervision/opener.h"

#include "daemon/front/shm/rings.h"

static void note(const char *line) {
    log_line(LEVEL_DEBUG, "%s", line);
}

static void deliver_failure(struct loop_task *task) {
    struct opener *opener = CONTAINER_OF(task, struct opener, failure_task);
    opener->failed(opener, &opener->failure);
}

/* Engine thread. */
static void post_failure(void *context, const struct error *error) {
    struct opener *opener = context;
    opener->failure = *error;
    opener->failure_task.run = deliver_failure;
    loop_queue_post(&opener->service->loop_queue, &opener->failure_task);
}

/* Pool thread. */
static void open_device(uv_work_t *work) {
    struct opener *opener = CONTAINER_OF(work, struct opener, work);
    const struct options *options = opener->service->options;
    struct backend_config backend_config = {.name = options->backend,
                                            .device = (int)options->device,
                                            .spin_us = options->spin_us,
                                            .resident = options->engine.resident,
                                            .cpu_threads = (int)options->cpu.threads,
                                            .cpu_isa = options->cpu.isa,
                                            .note = note};
    struct backend *backend = NULL;
    if (!backend_open(&backend_config, &backend, &opener->error))
        return;
    struct engine_config engine_config = {.backend = backend,
                                          .registry = opener->service->registry,
                                          .source = &opener->service->rings->source,
                                          .spin_us = options->spin_us,
                                          .max_delay_us = (uint64_t)options->batch.max_delay_us,
                                          .max_rows = (uint32_t)options->batch.max_rows,
                                          .cpu = (int)options->engine.cpu,
                                          .probe_ms = (uint64_t)options->health.probe_ms,
                                          .hang_ms = (uint64_t)options->health.hang_ms,
                                          .failed = post_failure,
                                          .context = opener};
    if (engine_start(&engine_config, &opener->engine, &opener->error))
        opener->backend = backend;
    else if (opener->error.status != STATUS_DEVICE_FAILED) /* closing a lost device may never return */
        backend->ops->close(backend);
}

static void hand_over(uv_work_t *work, int status) {
    (void)status;
    struct opener *opener = CONTAINER_OF(work, struct opener, work);
    if (opener->backend != NULL) {
        opener->service->backend = opener->backend;
        opener->service->engine = opener->engine;
    }
    opener->finished = true;
}

void opener_start(struct opener *opener) {
    (void)uv_queue_work(opener->service->loop, &opener->work, open_device, hand_over);
}

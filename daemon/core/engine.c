/* The engine as other threads see it. */
#include "daemon/core/engine.h"

#include <errno.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/core/engine_state.h"
#include "proto/clock.h"

enum {
    KEPT_BUFFER_BYTES = 1 << 20, /* registering memory is slow, so a small buffer stays for the next load */
    START_GRACE_S = 2,
};

/* After a failure the device may never return from a call, or may still write, so its part is left alone. */
static void destroy(struct engine *engine) {
    if (!engine->failed) {
        probe_close(&engine->probe, engine->config.backend);
        internal_request_release(&engine->internal, engine->config.backend);
    }
    batcher_destroy(engine->batcher);
    inbox_close(&engine->input.inbox);
    sem_destroy(&engine->started);
    sem_destroy(&engine->internal_done);
    free(engine);
}

static bool spawn(struct engine *engine, struct error *error) {
    int cpu = engine->config.cpu;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    sigset_t signals;
    sigfillset(&signals);
    pthread_attr_setsigmask_np(&attributes, &signals);
    if (cpu >= 0) {
        cpu_set_t cores;
        CPU_ZERO(&cores);
        CPU_SET(cpu, &cores);
        pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores);
    }
    int failure = pthread_create(&engine->thread, &attributes, engine_thread_run, engine);
    pthread_attr_destroy(&attributes);
    if (failure == EINVAL && cpu >= 0)
        return error_set(error, STATUS_BAD_REQUEST,
                         "engine.cpu is %d, a core that this process cannot use; name another, or -1", cpu);
    if (failure != 0)
        return error_set(error, STATUS_OVERLOADED, "cannot start the engine thread: %s", strerror(failure));
    pthread_setname_np(engine->thread, "engine");
    return true;
}

/* False if the thread is stuck inside the backend, where it cannot notice the hang itself. */
static bool wait_for_start(struct engine *engine) {
    uint64_t hang_ms = engine->config.hang_ms;
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += (time_t)(hang_ms / 1000) + START_GRACE_S;
    int result;
    do
        result = hang_ms != 0 ? sem_clockwait(&engine->started, CLOCK_MONOTONIC, &deadline)
                              : sem_wait(&engine->started);
    while (result != 0 && errno == EINTR);
    return result == 0;
}

static void send_command(struct engine *engine, enum command command) {
    atomic_fetch_or(&engine->input.commands, command);
    engine_wake(engine);
}

static void join(struct engine *engine) {
    send_command(engine, COMMAND_STOP);
    pthread_join(engine->thread, NULL);
}

static bool assemble(struct engine *engine, struct error *error) {
    const struct engine_config *config = &engine->config;
    sem_init(&engine->started, 0, 0);
    sem_init(&engine->internal_done, 0, 0);
    if (!inbox_open(&engine->input.inbox, error))
        return false;
    engine->batcher = batcher_create(config->backend, config->max_delay_us, config->max_rows);
    if (engine->batcher == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the batcher");
    return probe_open(&engine->probe, config->backend, error) && spawn(engine, error);
}

bool engine_start(const struct engine_config *config, struct engine **started, struct error *error) {
    struct engine *engine = aligned_alloc(_Alignof(struct engine), sizeof *engine);
    if (engine == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the engine");
    *engine = (struct engine){.config = *config, .view = {.registry = config->registry}};
    if (!assemble(engine, error)) {
        destroy(engine);
        return false;
    }
    if (!wait_for_start(engine)) {
        pthread_detach(engine->thread);
        return error_set(error, STATUS_DEVICE_FAILED,
                         "the device hung: the checked product took over %" PRIu64 " ms (health.hang_ms)",
                         config->hang_ms);
    }
    if (atomic_load(&engine->status.checked_ns) == 0) {
        join(engine);
        *error = engine->error;
        destroy(engine);
        return false;
    }
    *started = engine;
    return true;
}

void engine_stop(struct engine *engine) {
    join(engine);
    destroy(engine);
}

void engine_submit(struct engine *engine, struct request *request) {
    request->internal = false;
    inbox_post(&engine->input.inbox, request);
}

void engine_submit_internal(struct engine *engine, struct request *request) {
    request->internal = true;
    inbox_post(&engine->input.inbox, request);
}

void engine_wake(struct engine *engine) {
    inbox_signal(&engine->input.inbox);
}

void engine_hurry(struct engine *engine) {
    send_command(engine, COMMAND_HURRY);
}

void engine_fail(struct engine *engine, const struct error *error) {
    if (atomic_exchange(&engine->input.fault_claimed, true))
        return;
    engine->input.fault = *error;
    send_command(engine, COMMAND_FAIL);
}

static void internal_done(struct request *request) {
    sem_post(&CONTAINER_OF(request, struct engine, internal.request)->internal_done);
}

bool engine_try_matrix(struct engine *engine, struct matrix *matrix, const float *a, uint32_t rows, float *c,
                       struct error *error) {
    struct internal_request *internal = &engine->internal;
    struct request *request = &internal->request;
    if (!internal_request_prepare(internal, engine->config.backend, matrix, DTYPE_F32, rows, error))
        return false;
    memcpy(internal->a, a, rows * request->a_row_bytes);
    request->done = internal_done;
    inbox_post(&engine->input.inbox, request);
    while (sem_wait(&engine->internal_done) != 0)
        continue;

    if (request->status != STATUS_OK) {
        request_explain(request, error);
        return false;
    }
    memcpy(c, internal->c, rows * request->c_row_bytes);
    if (internal->buffer.bytes > KEPT_BUFFER_BYTES)
        internal_request_release(internal, engine->config.backend);
    return true;
}

static uint64_t age_ns(const _Atomic uint64_t *field, uint64_t now_ns) {
    uint64_t time_ns = atomic_load_explicit(field, memory_order_relaxed);
    return time_ns != 0 && time_ns < now_ns ? now_ns - time_ns : 0;
}

struct engine_vitals engine_vitals(const struct engine *engine, uint64_t now_ns) {
    const struct engine_status *status = &engine->status;
    return (struct engine_vitals){.failed = atomic_load(&status->failed),
                                  .stalled_ns = age_ns(&status->turn_ns, now_ns),
                                  .slice_age_ns = age_ns(&status->slice_ns, now_ns),
                                  .checked_age_ns = age_ns(&status->checked_ns, now_ns)};
}

#include "daemon/front/supervision/supervisor.h"

#include <inttypes.h>

#include "daemon/support/systemd.h"
#include "daemon/table/tables.h"
#include "proto/clock.h"

enum {
    PERIOD_MS = 250,
    OPEN_MS = 300000, /* opening a device may include compiling PTX for it */
    /* The loader's calls block by design. Each gets this many times health.hang_ms, and time for its bytes.
     */
    LOADER_HANG_FACTOR = 3,
    SLOWEST_BYTES_PER_MS = 100000,
};

static void report_progress(struct supervisor *supervisor) {
    struct service *service = supervisor->service;
    struct load_progress progress;
    bool was_loading = supervisor->loading;
    supervisor->loading = service->loader != NULL && loader_progress(service->loader, &progress);
    if (!supervisor->loading) {
        if (was_loading)
            service_report_ready(service);
        return;
    }
    /* Each report extends systemd's timeout, so a load that gets nowhere makes none. */
    if (progress.steps == supervisor->load_steps)
        return;
    supervisor->load_steps = progress.steps;
    char text[MATRIX_NAME_MAX + 128];
    (void)snprintf(text, sizeof text, "loading matrix \"%s\" (%u of %u): %" PRIu64 " of %" PRIu64 " MiB",
                   progress.matrix, progress.index, progress.count, progress.done_bytes >> 20,
                   progress.total_bytes >> 20);
    if (service->status == HEALTH_STARTING)
        service_set_status(service, HEALTH_STARTING, "%s", text);
    else
        systemd_report(SYSTEMD_LOADING, text);
}

static void report_table_progress(struct supervisor *supervisor) {
    struct service *service = supervisor->service;
    struct tables_progress progress;
    if (service->status != HEALTH_STARTING || service->tables == NULL ||
        !tables_progress(service->tables, &progress) || progress.steps == supervisor->table_steps)
        return;
    supervisor->table_steps = progress.steps;
    service_set_status(service, HEALTH_STARTING, "loading table \"%s\": %" PRIu64 " rows", progress.table,
                       progress.rows);
}

static void declare_hung(struct supervisor *supervisor, const char *what, uint64_t stuck_ms) {
    struct error error;
    (void)error_set(&error, STATUS_DEVICE_FAILED, "the device hung: after %" PRIu64 " ms, %s", stuck_ms,
                    what);
    supervisor->hung(supervisor, &error);
}

/* Before there is an engine, the watchdog vouches for the loop alone. */
static bool watch_opening(struct supervisor *supervisor) {
    supervisor->stuck_ms += supervisor->period_ms;
    if (supervisor->stuck_ms < OPEN_MS) {
        systemd_report(SYSTEMD_LOADING, supervisor->service->reason);
        return true;
    }
    declare_hung(supervisor, "it is still not open", supervisor->stuck_ms);
    return false;
}

/* True if the engine is taking turns, or asleep with nothing to do. */
static bool watch_engine(struct supervisor *supervisor) {
    const struct service *service = supervisor->service;
    struct engine_vitals vitals = engine_vitals(service->engine, clock_now_ns());
    if (vitals.stalled_ns / 1000000 < supervisor->period_ms) {
        supervisor->stuck_ms = 0;
        return !vitals.failed;
    }
    supervisor->stuck_ms += supervisor->period_ms;
    uint64_t hang_ms = (uint64_t)service->options->health.hang_ms;
    if (supervisor->stuck_ms >= hang_ms && vitals.stalled_ns / 1000000 >= hang_ms)
        declare_hung(supervisor, "a product is still inside its driver (health.hang_ms)",
                     supervisor->stuck_ms);
    return false;
}

static void watch_loader(struct supervisor *supervisor, enum call_kind kind) {
    const struct driver_calls *call = loader_driver_calls(supervisor->service->loader, kind);
    uint64_t count = call->count;
    uint64_t *stuck_ms = &supervisor->loader_stuck_ms[kind];
    *stuck_ms =
        count % 2 == 1 && count == supervisor->loader_call[kind] ? *stuck_ms + supervisor->period_ms : 0;
    supervisor->loader_call[kind] = count;
    uint64_t limit_ms = LOADER_HANG_FACTOR * (uint64_t)supervisor->service->options->health.hang_ms +
                        call->bytes / SLOWEST_BYTES_PER_MS;
    if (*stuck_ms >= limit_ms)
        declare_hung(supervisor, "an upload or an allocation is still inside its driver (health.hang_ms)",
                     *stuck_ms);
}

static void on_tick(uv_timer_t *timer) {
    struct supervisor *supervisor = CONTAINER_OF(timer, struct supervisor, timer);
    const struct service *service = supervisor->service;
    if (service->status == HEALTH_FAILED)
        return;
    report_progress(supervisor);
    report_table_progress(supervisor);
    for (enum call_kind kind = 0; service->loader != NULL && kind < CALL_KINDS; kind++)
        watch_loader(supervisor, kind);
    bool alive = service->engine != NULL ? watch_engine(supervisor) : watch_opening(supervisor);
    if (alive && supervisor->watchdog)
        systemd_feed_watchdog();
}

void supervisor_start(struct supervisor *supervisor) {
    uint64_t watchdog_us = systemd_watchdog_us();
    uint64_t quarter_ms = watchdog_us / 4000 + 1;
    supervisor->watchdog = watchdog_us != 0;
    supervisor->period_ms = supervisor->watchdog && quarter_ms < PERIOD_MS ? quarter_ms : PERIOD_MS;
    uv_timer_init(supervisor->service->loop, &supervisor->timer);
    uv_timer_start(&supervisor->timer, on_tick, supervisor->period_ms, supervisor->period_ms);
}

void supervisor_stop(struct supervisor *supervisor) {
    uv_close((uv_handle_t *)&supervisor->timer, NULL);
}

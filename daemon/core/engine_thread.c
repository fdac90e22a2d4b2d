/* The engine thread's loop. A turn collects completions, takes in requests and submits slices, in that order,
 * so that a result goes out and a lone request starts within the turn that first sees it. */
#include <inttypes.h>
#include <sys/param.h>

#include "daemon/core/engine_state.h"
#include "proto/arithmetic.h"
#include "proto/clock.h"

enum {
    NS_PER_MS = 1000 * 1000,
    /* A longer turn did work inside the backend's poll, and more is likely to follow. */
    IDLE_TURN_NS = 5000,
    /* A shorter sleep until a caller is due would cost more than it saves. */
    SLEEP_MIN_NS = 100000,
    /* The most that one turn counts towards a hang, so that a paused process does not blame the device. */
    COUNTED_TURN_NS = 250 * NS_PER_MS,
};

static void publish(_Atomic uint64_t *field, uint64_t time_ns) {
    atomic_store_explicit(field, time_ns, memory_order_relaxed);
}

static bool has_started(const struct engine *engine) {
    return atomic_load_explicit(&engine->status.checked_ns, memory_order_relaxed) != 0;
}

static void read_clock(struct engine *engine) {
    engine->now_ns = clock_now_ns();
    publish(&engine->status.turn_ns, engine->now_ns);
}

/* Work that took long may be followed by more, whatever its caller's pace. */
static void keep_spinning(struct engine *engine) {
    uint64_t worked_ns = least(engine->now_ns - engine->request_ns, engine->pace.spin_ns);
    engine->spin_ends_ns =
        MAX(engine->spin_ends_ns, engine->now_ns + MAX(engine->request_spin_ns, worked_ns));
}

/* The cause is in `engine->error`. Readiness drops before any client hears of it. */
static void fail(struct engine *engine) {
    engine->failed = true;
    engine->error.status = STATUS_DEVICE_FAILED;
    engine->probe_due_ns = UINT64_MAX;
    atomic_store(&engine->status.failed, true);
    publish(&engine->status.slice_ns, 0);
    if (!has_started(engine))
        sem_post(&engine->started);
    else if (engine->config.failed != NULL)
        engine->config.failed(engine->config.context, &engine->error);
    batcher_fail(engine->batcher, engine->now_ns);
}

static void apply_commands(struct engine *engine) {
    unsigned commands = atomic_load(&engine->input.commands);
    if (commands & (COMMAND_HURRY | COMMAND_STOP))
        batcher_hurry(engine->batcher);
    engine->stopping = (commands & COMMAND_STOP) != 0;
    if ((commands & COMMAND_FAIL) && !engine->failed) {
        engine->error = engine->input.fault;
        fail(engine);
    }
}

static void watch_for_hang(struct engine *engine, uint64_t turn_ns) {
    uint64_t hang_ms = engine->config.hang_ms;
    engine->waited_ns += least(turn_ns, COUNTED_TURN_NS);
    if (hang_ms == 0 || engine->waited_ns <= hang_ms * NS_PER_MS)
        return;
    error_set(&engine->error, STATUS_DEVICE_FAILED,
              "the device hung: a product has not finished after %" PRIu64 " ms (health.hang_ms)", hang_ms);
    fail(engine);
}

/* Reads the clock for this turn. True if the backend got anything done. */
static bool collect(struct engine *engine) {
    struct backend *backend = engine->config.backend;
    uint64_t before_ns = engine->now_ns;
    int completed = engine->failed ? 0 : backend->ops->poll(backend, before_ns, &engine->error);
    read_clock(engine);
    if (completed < 0) {
        fail(engine);
    } else if (completed > 0) {
        for (int i = 0; i < completed; i++) {
            if (batcher_complete(engine->batcher, engine->now_ns))
                keep_spinning(engine);
        }
        engine->waited_ns = 0;
        publish(&engine->status.slice_ns, batcher_in_flight(engine->batcher) > 0 ? engine->now_ns : 0);
    } else if (batcher_in_flight(engine->batcher) > 0) {
        watch_for_hang(engine, engine->now_ns - before_ns);
    }
    return completed != 0 || engine->now_ns - before_ns > IDLE_TURN_NS;
}

static void add_request(struct engine *engine, struct request *request) {
    if (!request->internal && engine->config.spin_us > 0) {
        engine->request_ns = engine->now_ns;
        engine->request_spin_ns = pace_note_request(&engine->pace, request->flow, engine->now_ns);
        keep_spinning(engine);
    }
    batcher_add(engine->batcher, request, engine->now_ns);
}

void engine_accept(struct engine *engine, struct request *request) {
    request->internal = false;
    /* A source that keeps supplying work must not put off the stop. */
    if (engine->stopping)
        atomic_store(&request->flow->cancelled, true);
    add_request(engine, request);
}

/* The inbox comes last, so that it holds every write whose reply the sender of a ring's search has seen. */
static void take_requests(struct engine *engine) {
    struct engine_source *source = engine->config.source;
    if (source != NULL && source->poll(source, &engine->view, engine->now_ns))
        keep_spinning(engine);
    for (struct request *request = inbox_take(&engine->input.inbox), *next; request != NULL; request = next) {
        next = request->next;
        add_request(engine, request);
    }
}

static bool submit_slices(struct engine *engine) {
    struct backend *backend = engine->config.backend;
    bool submitted = false;
    for (const struct slice *slice; (slice = batcher_next(engine->batcher, engine->now_ns)) != NULL;) {
        if (slice->matrix != NULL)
            backend->ops->submit(backend, slice);
        if (batcher_in_flight(engine->batcher) == 1)
            publish(&engine->status.slice_ns, engine->now_ns);
        submitted = true;
    }
    return submitted;
}

static void probe_done(struct request *request) {
    CONTAINER_OF(request, struct engine, probe.internal.request)->probe_returned =
        request->status == STATUS_OK;
}

static void check_probe(struct engine *engine) {
    engine->probe_returned = false;
    if (!probe_verify(&engine->probe, &engine->error)) {
        fail(engine);
        return;
    }
    bool first = !has_started(engine);
    publish(&engine->status.checked_ns, engine->now_ns);
    if (engine->config.probe_ms != 0)
        engine->probe_due_ns = engine->now_ns + engine->config.probe_ms * NS_PER_MS;
    if (first)
        sem_post(&engine->started);
}

static void start_probe(struct engine *engine) {
    struct request *request = probe_next(&engine->probe);
    request->done = probe_done;
    engine->probe_due_ns = UINT64_MAX;
    add_request(engine, request);
}

/* True if the next turn should follow without a pause. */
static bool take_turn(struct engine *engine) {
    if (inbox_was_signalled(&engine->input.inbox))
        apply_commands(engine);
    bool busy = collect(engine);
    if (engine->probe_returned)
        check_probe(engine);
    if (engine->now_ns >= engine->probe_due_ns && !engine->stopping)
        start_probe(engine);
    batcher_prune(engine->batcher, engine->now_ns);
    take_requests(engine);
    return submit_slices(engine) || busy;
}

static void sleep_until_needed(struct engine *engine, uint64_t wake_ns) {
    struct engine_source *source = engine->config.source;
    if (!engine->failed)
        engine->config.backend->ops->rest(engine->config.backend);
    if (source != NULL && !source->sleep(source))
        return;
    uint64_t due_ns = least(least(batcher_due_ns(engine->batcher), engine->probe_due_ns), wake_ns);
    if (engine->config.backend->ops->warm_up != NULL) /* the CPU backend's own threads would still be cold */
        due_ns = least(due_ns, pace_sleep_limit_ns(&engine->pace, engine->now_ns));
    publish(&engine->status.turn_ns, 0);
    inbox_wait(&engine->input.inbox, source != NULL ? source->fd : -1,
               due_ns > engine->now_ns ? due_ns - engine->now_ns : 0);
    read_clock(engine);
    pace_note_wakeup(&engine->pace, wake_ns, engine->now_ns);
    if (source != NULL)
        source->woke(source);
}

static void await_caller(struct engine *engine) {
    struct backend *backend = engine->config.backend;
    uint64_t wake_ns = pace_wake_ns(&engine->pace, engine->now_ns);
    if (wake_ns > engine->now_ns + SLEEP_MIN_NS)
        sleep_until_needed(engine, wake_ns);
    else if (!engine->failed && backend->ops->warm_up != NULL)
        backend->ops->warm_up(backend);
}

void *engine_thread_run(void *argument) {
    struct engine *engine = argument;
    engine->pace.spin_ns = (uint64_t)MAX(engine->config.spin_us, 0) * 1000;
    read_clock(engine);
    for (;;) {
        bool busy = take_turn(engine);
        bool in_flight = batcher_in_flight(engine->batcher) > 0;
        if (engine->stopping && !in_flight)
            break;
        if (!in_flight && engine->config.spin_us >= 0 && engine->now_ns >= engine->spin_ends_ns)
            await_caller(engine);
        else if (!busy)
            clock_spin_once();
    }
    if (!engine->failed)
        engine->config.backend->ops->rest(engine->config.backend);
    registry_view_close(&engine->view);
    return NULL;
}

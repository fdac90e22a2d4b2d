/* The engine thread: takes requests, batches them, runs them on the backend and completes them. */
#ifndef DAEMON_CORE_ENGINE_H
#define DAEMON_CORE_ENGINE_H

#include "daemon/core/request.h"

struct engine;

/* A supply of requests that the engine polls itself. Its functions run on the engine thread. */
struct engine_source {
    /* Hands over what has arrived through engine_accept, and flushes completions. True if a client was
     * active, which extends spinning. Called on every turn, and at least once after each engine_wake. */
    bool (*poll)(struct engine_source *, struct registry_view *, uint64_t now_ns);
    /* The engine is about to sleep: flush completions, and arrange for engine_wake or `fd` to end that.
     * False if work has come; the engine then stays awake, and does not call `woke`. */
    bool (*sleep)(struct engine_source *);
    /* A caller may be due: poll those that were active last, so that they need not wake the engine. */
    void (*woke)(struct engine_source *);
    int fd; /* readable when the engine must wake; an epoll descriptor serves for many */
};

struct engine_config {
    struct backend *backend;
    struct registry *registry;
    struct engine_source *source; /* may be NULL */
    int64_t spin_us;
    uint64_t max_delay_us;
    uint32_t max_rows;
    int cpu;           /* the core to pin the thread to, or -1 */
    uint64_t probe_ms; /* between checked products; 0 for none after the first */
    uint64_t hang_ms;  /* a slice that runs for longer fails the device; 0 for no limit */
    /* Called once, on the engine thread, when the device fails. Every request then gets that status. */
    void (*failed)(void *context, const struct error *error);
    void *context;
};

/* Starts the thread and returns once the first checked product has passed; if it has not, the error is
 * STATUS_DEVICE_FAILED and `failed` is not called. Like engine_stop, this blocks and uses the backend's
 * loader-thread operations, so nothing else may use those meanwhile. */
MUST_CHECK bool engine_start(const struct engine_config *config, struct engine **engine, struct error *error);
/* Completes what was submitted, then joins the thread and frees the engine. */
void engine_stop(struct engine *engine);

/* Any thread; lock-free, and makes a system call only if the engine sleeps. */
void engine_submit(struct engine *engine, struct request *request);
/* The same for the daemon's own work, which is outside the stats. */
void engine_submit_internal(struct engine *engine, struct request *request);
/* Engine thread only, from a source's poll. It may call `done` before it returns. */
void engine_accept(struct engine *engine, struct request *request);
/* Any thread: makes the engine take one turn, without starting it spinning. */
void engine_wake(struct engine *engine);
/* Any thread: from now on no batch is held open for `max_delay_us`. For a drain. */
void engine_hurry(struct engine *engine);
/* Any thread: fails the device for a fault that was noticed elsewhere. */
void engine_fail(struct engine *engine, const struct error *error);

/* Multiplies `rows` × K values by a planned, unpublished matrix and waits for the `rows` × N results. The
 * rows go the way of any request, outside the stats. Loader thread. */
MUST_CHECK bool engine_try_matrix(struct engine *engine, struct matrix *matrix, const float *a, uint32_t rows,
                                  float *c, struct error *error);

struct engine_vitals {
    bool failed;
    uint64_t stalled_ns;     /* since the thread last took a turn; 0 while it sleeps with nothing to do */
    uint64_t slice_age_ns;   /* for how long the oldest slice in flight has been the oldest; 0 with none */
    uint64_t checked_age_ns; /* since the last checked product passed */
};

/* Any thread; lock-free. The engine fails a hung device by itself, but cannot while it is stuck inside a call
 * to the backend: `stalled_ns` shows that. */
struct engine_vitals engine_vitals(const struct engine *engine, uint64_t now_ns);

#endif

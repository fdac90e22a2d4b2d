/* The engine thread: takes requests, batches them, runs them on the backend and completes them. */
#ifndef DAEMON_CORE_ENGINE_H
#define DAEMON_CORE_ENGINE_H

#include "daemon/core/request.h"

struct engine;

/* A supply of requests that the engine polls itself. Its functions run on the engine thread. */
struct engine_source {
    /* Hands over what has arrived through engine_accept, and flushes completions. True if a client was
     * active, which extends spinning. Called on every turn, and at least once after each engine_wake. */
    bool (*poll)(struct engine_source *, const struct catalog *, uint64_t now_ns);
    /* The engine is about to sleep: arrange for engine_wake or `fd` to end that. False if work has come. */
    bool (*sleep)(struct engine_source *);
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
    int cpu; /* the core to pin the thread to, or -1 */
    /* Called once, on the engine thread, when the device fails; every request then gets STATUS_DEVICE_FAILED.
     */
    void (*failed)(void *context, const struct error *error);
    void *context;
};

MUST_CHECK bool engine_start(const struct engine_config *config, struct engine **engine, struct error *error);
/* Completes what was submitted, then joins the thread and frees the engine. */
void engine_stop(struct engine *engine);

/* Any thread; lock-free, and makes a system call only if the engine sleeps. */
void engine_submit(struct engine *engine, struct request *request);
/* Engine thread only, from a source's poll. */
void engine_accept(struct engine *engine, struct request *request);
/* Any thread: makes the engine take one turn, without starting it spinning. */
void engine_wake(struct engine *engine);

#endif

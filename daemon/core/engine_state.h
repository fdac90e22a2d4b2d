/* The engine's insides, shared by its thread (engine_thread.c) and the calls of other threads (engine.c). */
#ifndef DAEMON_CORE_ENGINE_STATE_H
#define DAEMON_CORE_ENGINE_STATE_H

#include <pthread.h>
#include <semaphore.h>

#include "daemon/core/batcher.h"
#include "daemon/core/engine.h"
#include "daemon/core/inbox.h"
#include "daemon/core/pace.h"
#include "daemon/core/probe.h"

enum { CACHE_LINE_BYTES = 64 };

/* What other threads ask of the engine, as bits. */
enum command { COMMAND_HURRY = 1, COMMAND_STOP = 2, COMMAND_FAIL = 4 };

/* Written by other threads. It has cache lines of its own, so that the engine's spinning costs them nothing.
 */
struct engine_input {
    _Alignas(CACHE_LINE_BYTES) struct inbox inbox;
    atomic_uint commands;
    atomic_bool fault_claimed;
    struct error fault; /* written by whoever claims it, before COMMAND_FAIL */
};

/* Written by the engine thread for engine_vitals. A time is 0 where there is none. */
struct engine_status {
    _Alignas(CACHE_LINE_BYTES) _Atomic uint64_t turn_ns;
    _Atomic uint64_t slice_ns, checked_ns;
    atomic_bool failed;
};

struct engine {
    struct engine_input input;
    struct engine_status status;
    struct engine_config config;
    pthread_t thread;
    sem_t started; /* posted after the first checked product, or the failure that prevented it */

    /* The engine thread's own. */
    struct batcher *batcher;
    struct registry_view view;
    uint64_t now_ns, spin_ends_ns;
    struct pace pace;
    uint64_t request_ns,
        request_spin_ns;   /* the last request's arrival, and the spin that its pace asks for */
    uint64_t waited_ns;    /* for the oldest slice in flight */
    uint64_t probe_due_ns; /* UINT64_MAX while one runs */
    struct probe probe;
    struct error error;
    bool probe_returned, stopping, failed;

    /* The loader thread's own. */
    struct internal_request internal;
    sem_t internal_done;
};

/* The thread's body; `argument` is the engine. */
void *engine_thread_run(void *argument);

#endif

/* Watches the other threads from the loop: reports loading progress, notices a thread that is stuck in the
 * driver, and feeds systemd's watchdog while all is well. The caller owns it. Loop thread only. */
#ifndef DAEMON_FRONT_SUPERVISION_SUPERVISOR_H
#define DAEMON_FRONT_SUPERVISION_SUPERVISOR_H

#include "daemon/front/service.h"

struct supervisor {
    struct service *service;
    /* The device will not answer again, and the thread that asked may never return. */
    void (*hung)(struct supervisor *, const struct error *);

    uv_timer_t timer;
    uint64_t period_ms;
    /* These are counted in ticks, so that a process that was paused does not seem stuck. */
    uint64_t stuck_ms, loader_stuck_ms[CALL_KINDS];
    uint64_t loader_call[CALL_KINDS], load_steps, table_steps;
    bool loading, watchdog;
};

/* The first group of fields must be set. */
void supervisor_start(struct supervisor *supervisor);
/* It stays in place until the loop's next turn. */
void supervisor_stop(struct supervisor *supervisor);

#endif

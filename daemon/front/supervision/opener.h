/* Opens the backend and starts the engine on a thread of libuv's pool, since that takes seconds and health
 * must answer meanwhile. The caller owns it, for as long as the engine runs. Loop thread only. */
#ifndef DAEMON_FRONT_SUPERVISION_OPENER_H
#define DAEMON_FRONT_SUPERVISION_OPENER_H

#include "daemon/front/service.h"

struct opener {
    struct service *service;
    /* The engine has lost the device. */
    void (*failed)(struct opener *, const struct error *);

    /* Once this is set, either the service has its backend and engine, or `error` says why it has neither. */
    bool finished;
    struct error error;

    uv_work_t work;
    struct backend *backend;
    struct engine *engine;
    struct loop_task failure_task;
    struct error failure;
};

/* The first group of fields must be set, and the service must have its rings. */
void opener_start(struct opener *opener);

#endif

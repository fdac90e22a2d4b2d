/* What the front's modules share. main.c owns it and everything that it points to. Loop thread only, but
 * for the options and what is atomic. */
#ifndef DAEMON_FRONT_SERVICE_H
#define DAEMON_FRONT_SERVICE_H

#include <uv.h>

#include "daemon/front/loop_queue.h"
#include "daemon/front/memory/admission.h"
#include "daemon/front/work_queue.h"

struct rings;
struct tables;

/* The status only ever moves down this list. */
enum health { HEALTH_STARTING, HEALTH_READY, HEALTH_DRAINING, HEALTH_FAILED };

struct service {
    /* Set before any client can connect. */
    uv_loop_t *loop;
    const struct options *options; /* as at start */
    struct state_dir *state_dir;
    struct registry *registry;
    struct registry_view view; /* the loop's own; its catalog is empty until the first load ends */
    struct loop_queue loop_queue;
    struct admission admission;
    struct work_queue json_work; /* long JSON, and other work on a request's values */
    struct rings *rings;
    gid_t admin_group;

    struct list running;      /* the exchanges that are accepted and not yet computed */
    atomic_size_t unanswered; /* those that began before a drain, and are not yet released */
    atomic_size_t http_connections;

    /* NULL until the backend has opened; set whenever the status is or has been HEALTH_READY. */
    struct backend *backend;
    struct engine *engine;
    struct loader *loader;
    struct tables *tables;

    _Atomic(enum health) status;           /* any thread may read it */
    char reason[ERROR_MESSAGE_BYTES];      /* for people; empty when ready */
    char reload_note[ERROR_MESSAGE_BYTES]; /* what the last reload left undone; empty if nothing */
    uint64_t started_ns;
    time_t started_at; /* the same moment, on the calendar */
};

const char *health_name(enum health status);

/* Changes the status and the reason, and tells the service manager. A move up the list is ignored. */
PRINTF_LIKE(3) void service_set_status(struct service *service, enum health status, const char *format, ...);

/* If the status is HEALTH_READY, tells the service manager so again, with the reload note. */
void service_report_ready(const struct service *service);
/* Sets the reload note, and reports it. */
void service_note_reload(struct service *service, const struct load *load);

/* True if new work may be accepted. If not, `error` is STATUS_UNAVAILABLE or STATUS_DEVICE_FAILED. */
MUST_CHECK bool service_check_ready(const struct service *service, struct error *error);

/* For how long a client may stop in the middle of a request, and what it is told after that. */
uint64_t service_sender_stall_ms(const struct service *service);
void service_explain_stall(const struct service *service, struct error *error);

static inline const struct catalog *service_catalog(struct service *service) {
    return registry_view_catalog(&service->view);
}

#endif

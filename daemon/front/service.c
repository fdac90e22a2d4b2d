#include "daemon/front/service.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "daemon/support/systemd.h"

const char *health_name(enum health status) {
    static const char *const names[] = {"starting", "ready", "draining", "failed"};
    return names[status];
}

void service_set_status(struct service *service, enum health status, const char *format, ...) {
    if (status < service->status || service->status == HEALTH_FAILED)
        return;
    service->status = status;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(service->reason, sizeof service->reason, format, arguments);
    va_end(arguments);

    static const enum systemd_state states[] = {SYSTEMD_LOADING, SYSTEMD_READY, SYSTEMD_STOPPING,
                                                SYSTEMD_FAILED};
    systemd_report(states[status], service->reason[0] != '\0' ? service->reason : health_name(status));
}

void service_report_ready(const struct service *service) {
    if (service->status != HEALTH_READY)
        return;
    char text[sizeof service->reload_note + 16];
    (void)snprintf(text, sizeof text, "ready%s%s", service->reload_note[0] != '\0' ? ", but " : "",
                   service->reload_note);
    systemd_report(SYSTEMD_READY, text);
}

void service_note_reload(struct service *service, const struct load *load) {
    bool failed = load->error.status != STATUS_OK;
    const char *detail = failed ? load->error.message : load->needs_restart;
    service->reload_note[0] = '\0';
    if (detail[0] != '\0')
        (void)snprintf(service->reload_note, sizeof service->reload_note, "%s: %.*s",
                       failed ? "the last reload failed" : "these options need a restart",
                       (int)sizeof service->reload_note - 32, detail);
    service_report_ready(service);
}

bool service_check_ready(const struct service *service, struct error *error) {
    if (service->status == HEALTH_READY)
        return true;
    if (service->status == HEALTH_FAILED)
        return error_set(error, STATUS_DEVICE_FAILED, "%s; try again once the daemon has restarted",
                         service->reason);
    return error_set(error, STATUS_UNAVAILABLE, "the daemon is %s (%s); try again shortly",
                     health_name(service->status), service->reason);
}

/* A request that is half sent at a stop will be refused, so it is not waited for as long. */
uint64_t service_sender_stall_ms(const struct service *service) {
    enum { STOPPING_MS = 500 };
    uint64_t stall_ms = service->options->limits.stall_ms;
    return service->status > HEALTH_READY ? least(stall_ms, STOPPING_MS) : stall_ms;
}

void service_explain_stall(const struct service *service, struct error *error) {
    if (service->status <= HEALTH_READY || service_check_ready(service, error))
        error_set(error, STATUS_TIMEOUT,
                  "the request made no progress for limits.stall_ms (%" PRIu64 "); send each without pausing",
                  service->options->limits.stall_ms);
}

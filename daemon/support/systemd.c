#include "daemon/support/systemd.h"

#include <string.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include "daemon/support/log.h"

#define EXTEND_TIMEOUT "EXTEND_TIMEOUT_USEC=90000000\n"

void systemd_report(enum systemd_state state, const char *text) {
    static const char *const assignments[] = {
        [SYSTEMD_LOADING] = EXTEND_TIMEOUT,
        [SYSTEMD_READY] = "READY=1\n",
        [SYSTEMD_RELOADING] = ("RELOADING=1\n" EXTEND_TIMEOUT),
        [SYSTEMD_STOPPING] = "STOPPING=1\n",
        [SYSTEMD_FAILED] = "",
    };
    /* A newline in a file's name would otherwise begin an assignment of its own. */
    char escaped[1024];
    (void)log_escape(text, escaped, sizeof escaped);
    (void)sd_notifyf(0, "%sSTATUS=%s", assignments[state], escaped);
}

uint64_t systemd_watchdog_us(void) {
    uint64_t period_us = 0;
    return sd_watchdog_enabled(0, &period_us) > 0 ? period_us : 0;
}

void systemd_feed_watchdog(void) {
    (void)sd_notify(0, "WATCHDOG=1");
}

bool systemd_take_listener(int *fd, struct error *error) {
    *fd = -1;
    int count = sd_listen_fds(1);
    if (count < 0)
        return error_set(error, STATUS_BAD_REQUEST, "cannot take the socket named by LISTEN_FDS: %s",
                         strerror(-count));
    if (count == 0)
        return true;
    if (count > 1 || sd_is_socket_unix(SD_LISTEN_FDS_START, SOCK_STREAM, 1, NULL, 0) <= 0)
        return error_set(error, STATUS_BAD_REQUEST,
                         "socket activation must pass one listening Unix stream socket, but passed %s; give "
                         "the socket unit a single ListenStream=PATH and Accept=no",
                         count > 1 ? "several" : "another kind");
    *fd = SD_LISTEN_FDS_START;
    return true;
}

/* What the daemon tells systemd, and takes from it. All of it does nothing under any other parent.
 * Loop thread only. */
#ifndef DAEMON_SUPPORT_SYSTEMD_H
#define DAEMON_SUPPORT_SYSTEMD_H

#include <stdint.h>

#include "proto/status.h"

enum systemd_state { SYSTEMD_LOADING, SYSTEMD_READY, SYSTEMD_RELOADING, SYSTEMD_STOPPING, SYSTEMD_FAILED };

/* `text` is what `systemctl status` shows. Each report of SYSTEMD_LOADING or SYSTEMD_RELOADING counts as
 * progress, and extends the timeout. */
void systemd_report(enum systemd_state state, const char *text);

/* 0 without a watchdog. */
uint64_t systemd_watchdog_us(void);
void systemd_feed_watchdog(void);

/* The listening Unix stream socket that socket activation passed, or -1 for none. Call it once, before any
 * thread starts. */
MUST_CHECK bool systemd_take_listener(int *fd, struct error *error);

#endif

/* All of the daemon's rings, as the source that the engine thread polls. main.c owns it. Loop thread only. */
#ifndef DAEMON_FRONT_RINGS_H
#define DAEMON_FRONT_RINGS_H

#include "daemon/core/engine.h"

struct rings;
struct service;

/* Before the engine starts. Needs the service's loop, options and mailbox. */
MUST_CHECK bool rings_open(struct service *service, struct rings **rings, struct error *error);
/* Once every tenant is closed and the engine has stopped. The loop's next turn frees it. */
void rings_close(struct rings *rings);

struct engine_source *rings_source(struct rings *rings);

/* Entries read from now on are answered `unavailable`. Calls `drained`, on a later turn of the loop, when
 * every accepted one has been answered. Call it at most once, and only while there is an engine. */
void rings_drain(struct rings *rings, void (*drained)(void *context), void *context);

/* Entries read from now on are answered `device_failed`. Each ring is also marked, so that its client learns
 * the cause even if the engine never takes another turn. */
void rings_fail(struct rings *rings);

#endif

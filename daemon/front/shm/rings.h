/* All of the daemon's rings, as the source that the engine thread polls. main.c owns it. Loop thread only. */
#ifndef DAEMON_FRONT_SHM_RINGS_H
#define DAEMON_FRONT_SHM_RINGS_H

#include "daemon/core/engine.h"
#include "daemon/front/shm/ring_queue.h"

struct rings;
struct service;

/* Before the engine starts. Needs the service's loop, options and mailbox. */
MUST_CHECK bool rings_open(struct service *service, struct rings **rings, struct error *error);
/* Once every tenant is closed and the engine has stopped. The loop's next turn frees it. */
void rings_close(struct rings *rings);

struct engine_source *rings_source(struct rings *rings);

/* Entries read from now on are answered `unavailable`. Calls `drained`, on a later turn of the loop, when
 * every accepted one has been answered. Only while there is an engine. A second call replaces the
 * callback, and NULL withdraws it. */
void rings_drain(struct rings *rings, void (*drained)(void *context), void *context);

/* Entries read from now on are answered `device_failed`. Each ring is also marked, so that its client learns
 * the cause even if the engine never takes another turn. */
void rings_fail(struct rings *rings);

/* Something that the engine thread is asked to let go of. `returned` is delivered once it has. */
struct rings_recall {
    struct letter returned;

    /* This module's own. */
    struct region *region;
    struct ring_queue *queue;
    struct rings_recall *next;
};

struct region_table *rings_regions(struct rings *rings);

/* Starts serving a ring. The caller keeps the queue, its memory and its descriptor until it is recalled. */
MUST_CHECK bool rings_add(struct rings *rings, struct ring_queue *queue, struct error *error);
/* Reads no more entries, and cancels the work not yet begun. */
void rings_recall_queue(struct rings *rings, struct ring_queue *queue, struct rings_recall *recall);
/* Takes the region out of the table. */
void rings_recall_region(struct rings *rings, struct region *region, struct rings_recall *recall);

#endif

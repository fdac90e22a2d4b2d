/* A job for libuv's workers, which take all of theirs from one queue. Each kind of job has only a few in it
 * at a time, so that no kind waits behind another. Called, and calls back, on the loop thread. */
#ifndef DAEMON_FRONT_WORK_QUEUE_H
#define DAEMON_FRONT_WORK_QUEUE_H

#include <uv.h>

#include "daemon/core/list.h"

/* The caller owns it, and sets the first two fields. main.c sizes libuv's pool for all of them together. */
struct work_queue {
    uv_loop_t *loop;
    size_t running_max;
    struct list waiting;
    size_t running;
};

/* The caller owns it, and keeps it in place until `done`. */
struct work_item {
    void (*run)(struct work_item *); /* on a worker */
    void (*done)(struct work_item *);
    struct work_queue *queue;
    struct list_node in_queue;
    uv_work_t work;
};

void work_start(struct work_item *item, struct work_queue *queue, void (*run)(struct work_item *),
                void (*done)(struct work_item *));

#endif

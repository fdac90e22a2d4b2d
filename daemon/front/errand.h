/* A job for libuv's workers, which take all of theirs from one queue. Each kind of job has only a few in it
 * at a time, so that no kind waits behind another. Called, and calls back, on the loop thread. */
#ifndef DAEMON_FRONT_ERRAND_H
#define DAEMON_FRONT_ERRAND_H

#include <uv.h>

#include "daemon/core/list.h"

/* Its holder owns it, and sets the first two fields. main.c sizes libuv's pool for all of them together. */
struct errand_queue {
    uv_loop_t *loop;
    size_t running_max;
    struct list waiting;
    size_t running;
};

/* Its holder owns it, and keeps it in place until `done`. */
struct errand {
    void (*run)(struct errand *); /* on a worker */
    void (*done)(struct errand *);
    struct errand_queue *queue;
    struct list_node in_queue;
    uv_work_t work;
};

void errand_start(struct errand *errand, struct errand_queue *queue, void (*run)(struct errand *),
                  void (*done)(struct errand *));

#endif

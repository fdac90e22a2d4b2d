/* Long JSON is parsed and written on libuv's workers, which take their jobs from one queue. Only a few of
 * these errands are in it at a time, so the copying and skipping of payloads never wait behind them. Called,
 * and calls back, on the loop thread. */
#ifndef DAEMON_FRONT_JSON_ERRAND_H
#define DAEMON_FRONT_JSON_ERRAND_H

#include <uv.h>

#include "daemon/core/list.h"

/* The service owns it. All zeros is an empty one. */
struct errand_queue {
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

void errand_start(struct errand *errand, struct errand_queue *queue, uv_loop_t *loop,
                  void (*run)(struct errand *), void (*done)(struct errand *));

#endif

/* Reads and drops a refused payload on one of libuv's workers. In an overload most bytes that arrive are of
 * this kind, and the loop has no time for them. Called, and calls back, on the loop thread. */
#ifndef DAEMON_FRONT_SOCKET_DISCARD_H
#define DAEMON_FRONT_SOCKET_DISCARD_H

#include <stdbool.h>
#include <stdint.h>
#include <uv.h>

#include "daemon/core/list.h"

/* Payloads take turns, first come first served. The roster owns it, zeroed at first. */
struct discard_queue {
    struct list waiting;
    size_t running;
};

/* `bytes` may be fewer than asked for: a slow client holds a worker only briefly. */
typedef void discard_done_fn(void *context, uint64_t bytes, bool at_end);

/* Until `done`, nobody else may read or close `fd`, which does not block. False if there is no memory. */
bool discard_start(struct discard_queue *queue, uv_loop_t *loop, int fd, uint64_t bytes,
                   discard_done_fn *done, void *context);

#endif

/* Has libuv's workers copy long payloads and replies between sockets and the pool. The loop is one thread,
 * and with several such transfers under way it would do little else. A lone transfer stays on the loop, where
 * it needs no handing over. Called, and calls back, on the loop thread. */
#ifndef DAEMON_FRONT_SOCKET_COPY_H
#define DAEMON_FRONT_SOCKET_COPY_H

#include <semaphore.h>

#include "daemon/front/exchange.h"

enum { COPY_FAST_BYTES = 128 << 10 }; /* a client that moved less at once is too slow to be waited for */

struct copy_queue {
    struct work_queue work;
    size_t threads;
    sem_t free_threads; /* one for each of them, which a worker takes while it copies */
    int last_fd;
    uint64_t last_asked_ms, shared_until_ms;
};

/* An end of file or an error only ends the job: the loop meets it next. */
typedef void copy_done_fn(struct exchange *exchange, size_t moved_bytes);

void copy_queue_init(struct copy_queue *queue, uv_loop_t *loop, size_t threads);

/* Starts to move some of the exchange's body or, if `outward`, of its reply, from `offset` on. False if the
 * loop should do it. Else the exchange is held, for `done` to unhold, and until then nobody else may use `fd`
 * in that direction. */
MUST_CHECK bool copy_start(struct copy_queue *queue, int fd, struct exchange *exchange, bool outward,
                           size_t offset, copy_done_fn *done);

#endif

/* Has libuv's workers copy long payloads and results between sockets and the pool. The loop is one thread,
 * and with several such transfers under way it would do little else, so that every refusal and every short
 * request came out of their time. A lone transfer stays on the loop, where it needs no handing over. Called,
 * and calls back, on the loop thread. */
#ifndef DAEMON_FRONT_TRANSFER_HAUL_H
#define DAEMON_FRONT_TRANSFER_HAUL_H

#include <semaphore.h>

#include "daemon/front/errand.h"
#include "daemon/front/memory/tensor.h"

enum {
    HAUL_BRISK_BYTES = 128 << 10, /* a client that had no more ready is too slow to be waited for */
    HAUL_PIECES_MAX = 40,
};

/* The service owns it. */
struct haul_queue {
    struct errand_queue errands;
    size_t threads;
    sem_t places;           /* one for each of them, which a worker takes while it copies */
    const void *last_asker; /* only ever compared */
    uint64_t last_asked_ms, shared_until_ms;
};

/* One turn at one socket. It is freed after `done`. */
struct haul {
    /* For `done`. An end of file or an error only ends the turn: the loop meets it next. */
    void *context;
    size_t moved_bytes;
    uint64_t waited_ms; /* for its turn, which is no fault of the client's */

    void (*done)(struct haul *);
    int fd;
    bool outward;
    struct iovec pieces[HAUL_PIECES_MAX];
    size_t piece_count;
    struct haul_queue *queue;
    struct errand errand;
    uint64_t queued_ns;
};

/* The bytes of `source` that lie together from `offset` on. */
typedef struct iovec haul_piece_fn(const void *source, size_t offset);

/* Lists `bytes` of it from `offset` on, or as many as `most` pieces hold. Returns how many pieces. */
size_t haul_list_pieces(struct iovec *pieces, size_t most, haul_piece_fn *piece_at, const void *source,
                        size_t offset, size_t bytes);

void haul_queue_init(struct haul_queue *queue, uv_loop_t *loop, size_t threads);

/* The connection `asker` has `bytes` more to move, from `offset` on. Each gives a haul to start for some of
 * them, or NULL if the loop should do it. An inward one reserves ahead, so trim the tensor afterwards; a NULL
 * leaves it as it was. */
struct haul *haul_in(struct haul_queue *queue, const void *asker, struct tensor *tensor, size_t offset,
                     uint64_t bytes);
struct haul *haul_out(struct haul_queue *queue, const void *asker, haul_piece_fn *piece_at,
                      const void *source, size_t offset, uint64_t bytes);

/* `fd` does not block. Until `done`, nobody may close it or use it in this direction. */
void haul_start(struct haul *haul, int fd, void (*done)(struct haul *), void *context);

#endif

/* Has libuv's workers copy long payloads and results between sockets and the pool. The loop is one thread,
 * and with several such transfers under way it would do little else, so that every refusal and every short
 * request came out of their time. A lone transfer stays on the loop, where it needs no handing over. Called,
 * and calls back, on the loop thread. */
#ifndef DAEMON_FRONT_SOCKET_HAUL_H
#define DAEMON_FRONT_SOCKET_HAUL_H

#include <semaphore.h>
#include <sys/uio.h>

#include "daemon/front/service.h"

enum {
    HAUL_LEAST_BYTES = 512 << 10, /* fewer are not worth a turn */
    HAUL_MOST_BYTES = 4 << 20,
    HAUL_BRISK_BYTES = 128 << 10, /* a client that had no more ready is too slow to be waited for */
    HAUL_PIECES_MAX = 40,
};

/* The roster owns it. */
struct haul_queue {
    struct service *service;
    struct list waiting;
    size_t running;         /* with libuv's workers */
    sem_t places;           /* copy_threads of them, which a worker takes while it copies */
    const void *last_asker; /* only ever compared */
    uint64_t last_asked_ms, shared_until_ms;
};

/* One turn at one socket. Its starter sets the first group in memory from calloc, which is freed after
 * `done`. */
struct haul {
    int fd; /* does not block; until `done`, nobody may close it or use it in this direction */
    bool outward;
    struct iovec pieces[HAUL_PIECES_MAX];
    size_t piece_count;
    void (*done)(struct haul *);
    void *context;

    /* For `done`. An end of file or an error only ends the turn: the loop meets it next. */
    size_t moved_bytes;
    uint64_t waited_ms; /* for its turn, which is no fault of the client's */

    struct haul_queue *queue;
    struct list_node in_queue;
    uv_work_t work;
    uint64_t queued_ms;
};

void haul_queue_init(struct haul_queue *queue, struct service *service);

/* `asker` has a long transfer to go on with. True if a worker should do that. */
bool haul_is_due(struct haul_queue *queue, const void *asker);

void haul_start(struct haul_queue *queue, struct haul *haul);

#endif

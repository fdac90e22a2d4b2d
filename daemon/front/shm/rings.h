/* All of the daemon's rings and regions, as the source that the engine thread polls. main.c owns it. The
 * functions are for the loop thread; ring_poller.c is the engine thread's side.
 *
 * Each ring's wake socket is in two epoll sets. The engine sleeps on one. The loop thread watches the other
 * and raises a flag, so that a spinning engine learns of a wakeup without asking the kernel. */
#ifndef DAEMON_FRONT_SHM_RINGS_H
#define DAEMON_FRONT_SHM_RINGS_H

#include "daemon/front/service.h"
#include "daemon/front/shm/ring_queue.h"

/* A ring or a region that the engine thread is asked to let go of. `returned` runs once it has. */
struct shm_recall {
    struct loop_task returned;
    struct region *region; /* one of these two is NULL */
    struct ring_queue *queue;
    struct shm_recall *next;
};

struct rings {
    /* Engine thread. */
    struct engine_source source;
    struct ring_context context;
    struct list active;
    size_t active_count;

    /* Shared. */
    atomic_bool woken;
    _Atomic(enum status) refusal; /* unless STATUS_OK, the answer to every entry read from now on */
    atomic_bool drained;          /* since `refusal` was set, every accepted entry has been answered */
    _Atomic(struct shm_recall *) recalls;
    struct region_table regions;

    /* Loop thread. */
    struct service *service;
    struct list all;
    int loop_fd;
    uv_poll_t watcher;
};

/* Before the engine starts. `rings` starts zeroed. */
MUST_CHECK bool rings_open(struct rings *rings, struct service *service, struct error *error);
/* Once every session is gone and the engine has stopped. */
void rings_close(struct rings *rings);

/* Sets `refusal`. STATUS_DEVICE_FAILED also marks each ring, so that its client learns the cause even if the
 * engine never takes another turn. */
void rings_refuse(struct rings *rings, enum status status);

/* Starts serving a ring. The caller keeps the queue, its memory and its descriptor until it is recalled. */
MUST_CHECK bool rings_add(struct rings *rings, struct ring_queue *queue, struct error *error);
/* A region leaves the table. A ring is read no more, and its work that has not begun is cancelled. */
void rings_recall(struct rings *rings, struct shm_recall *recall);

struct engine_source ring_poller_source(int epoll_fd);

#endif

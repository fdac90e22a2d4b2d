/* The daemon's side of one ring: takes its entries and publishes their completions in order. Its shm_object
 * owns it; between rings_add and its recall, only the engine thread uses it.
 *
 * The client can rewrite the shared memory at any moment. So an entry is copied out before it is looked at,
 * and no count or position is ever read back from there. */
#ifndef DAEMON_FRONT_SHM_RING_QUEUE_H
#define DAEMON_FRONT_SHM_RING_QUEUE_H

#include "daemon/core/engine.h"
#include "daemon/front/shm/ring_decode.h"

/* What all rings share on the engine thread. */
struct ring_context {
    struct ring_scope scope;
    struct engine *engine;
    struct loop_queue *loop_queue;
    enum status refusal;          /* unless STATUS_OK, the answer to every new entry */
    struct ring_queue *answering; /* the rings with completions to publish, or a client to wake */
    uint64_t unanswered;          /* entries taken, over all rings */
};

struct ring_slot {
    struct request request;
    struct ring_queue *queue;
    struct region *regions[2];
    bool accepted, finished;
};

struct ring_queue {
    struct list_node in_active;
    struct ring_view view;
    uint32_t taken, answered; /* the numbers of the latest entry and completion */
    uint64_t taken_ns;
    bool active;    /* polled on every turn; otherwise its client sends a wakeup */
    bool woken;     /* wakeups wait in the socket */
    bool answering; /* listed in the context */
    int wake_fd;

    struct list_node in_all; /* the loop thread's */
    const void *owner;
    struct ring_context *context;
    struct ring_queue *next_answering;
    struct loop_task *on_last_answer; /* once recalled: posted when every entry taken has been answered */
    struct flow flow;
    struct ring_target target;
    char label[MATRIX_LABEL_MAX + 1]; /* the last one that the client was told */
    struct ring_slot slots[];
};

size_t ring_queue_bytes(uint32_t entries);
/* Lays a ring out in zeroed `memory`; it starts inactive. NULL if memory ran out. Release it with free. */
struct ring_queue *ring_queue_create(void *memory, uint32_t entries, int wake_fd, const void *owner);

/* An entry is there, and so is a slot for it. */
static inline bool ring_queue_has_entry(const struct ring_queue *queue) {
    const struct ring_entry *entry = &queue->view.entries[queue->taken & queue->view.mask];
    return ring_is_published(&entry->sequence, queue->taken + 1) &&
           queue->taken - queue->answered <= queue->view.mask;
}

/* Takes one ring's share of a turn, and returns the work done, in accepted entries or their equivalent. */
unsigned ring_queue_take(struct ring_queue *queue, uint64_t now_ns);

/* Publishes the completions of all rings, and wakes the clients that sleep. */
void ring_queue_answer_all(struct ring_context *context);

#endif

/* The engine thread's side of the rings. A ring is either active, and polled on every turn, or parked, and
 * costs nothing until its client writes to its wake socket. */
#include <sys/epoll.h>

#include "daemon/front/shm/rings.h"

enum {
    TURN_WORK = 256,         /* entries taken before the engine goes back to its device */
    ALWAYS_ACTIVE = 16,      /* this few rings are cheaper to poll than to park */
    PARK_AFTER_NS = 5000000, /* of idleness, for the rest */
    EVENTS_AT_ONCE = 64,
};

static void activate(struct rings *rings, struct ring_queue *queue) {
    atomic_store_explicit(&queue->view.header->daemon_asleep, 0, memory_order_relaxed);
    queue->active = true;
    list_append(&rings->active, &queue->in_active);
    rings->active_count++;
}

static void deactivate(struct rings *rings, struct ring_queue *queue) {
    queue->active = false;
    list_remove(&rings->active, &queue->in_active);
    rings->active_count--;
}

/* False if an entry came first. Wakeups are cleared here, off the way of the request that they announce. */
static bool ask_for_wakeup(struct ring_queue *queue) {
    if (queue->woken)
        ring_clear_wakeups(queue->wake_fd);
    queue->woken = false;

    _Atomic uint32_t *asleep = &queue->view.header->daemon_asleep;
    atomic_store_explicit(asleep, 1, memory_order_relaxed);
    ring_fence(); /* the flag, before the last look */
    if (!ring_queue_has_entry(queue))
        return true;
    atomic_store_explicit(asleep, 0, memory_order_relaxed);
    return false;
}

static void activate_woken(struct rings *rings, uint64_t now_ns) {
    if (!atomic_load_explicit(&rings->woken, memory_order_relaxed) || !atomic_exchange(&rings->woken, false))
        return;
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(rings->source.fd, events, EVENTS_AT_ONCE, 0);
    if (count == EVENTS_AT_ONCE || count < 0)
        atomic_store(&rings->woken, true);
    for (int i = 0; i < count; i++) {
        struct ring_queue *queue = events[i].data.ptr;
        queue->woken = true;
        if (!queue->active) {
            queue->taken_ns = now_ns;
            activate(rings, queue);
        }
    }
}

static void let_go(struct rings *rings, struct shm_recall *recall) {
    struct ring_queue *queue = recall->queue;
    if (queue != NULL && queue->active)
        deactivate(rings, queue);

    if (queue != NULL && (queue->answered != queue->taken || queue->answering))
        queue->on_last_answer = &recall->returned;
    else if (queue == NULL && recall->region->ring_holds != 0)
        recall->region->on_last_hold = &recall->returned;
    else
        loop_queue_post(rings->context.loop_queue, &recall->returned);
}

static void read_recalls(struct rings *rings) {
    if (atomic_load_explicit(&rings->recalls, memory_order_relaxed) == NULL)
        return;
    struct shm_recall *next;
    for (struct shm_recall *recall = atomic_exchange(&rings->recalls, NULL); recall; recall = next) {
        next = recall->next;
        let_go(rings, recall);
    }
}

/* A ring that had entries goes to the back, so those that a busy turn did not reach are first in the next. */
static bool take_turns(struct rings *rings, uint64_t now_ns) {
    unsigned work = 0;
    bool took = false;
    struct list_node *node = rings->active.first;
    for (size_t left = rings->active_count; left > 0 && work < TURN_WORK; left--) {
        struct ring_queue *queue = CONTAINER_OF(node, struct ring_queue, in_active);
        node = node->next;
        if (ring_queue_has_entry(queue)) {
            rings->context.engine = rings->service->engine;
            work += ring_queue_take(queue, now_ns);
            took = true;
            list_remove(&rings->active, &queue->in_active);
            list_append(&rings->active, &queue->in_active);
        } else if (rings->active_count > ALWAYS_ACTIVE && now_ns - queue->taken_ns > PARK_AFTER_NS) {
            if (ask_for_wakeup(queue))
                deactivate(rings, queue);
            work++;
        }
    }
    return took;
}

static void answer(struct rings *rings) {
    ring_queue_answer_all(&rings->context);
    if (rings->context.refusal != STATUS_OK && rings->context.unanswered == 0)
        atomic_store(&rings->drained, true);
}

static bool source_poll(struct engine_source *source, struct registry_view *view, uint64_t now_ns) {
    struct rings *rings = CONTAINER_OF(source, struct rings, source);
    rings->context.scope.view = view;
    (void)registry_view_catalog(view); /* lets go of what is no longer served */
    rings->context.refusal = atomic_load(&rings->refusal);
    answer(rings);
    activate_woken(rings, now_ns);
    read_recalls(rings);
    bool active = take_turns(rings, now_ns);
    answer(rings);
    return active;
}

static void source_woke(struct engine_source *source) {
    struct rings *rings = CONTAINER_OF(source, struct rings, source);
    atomic_store(&rings->woken, true);
    for (struct list_node *node = rings->active.first; node != NULL; node = node->next) {
        struct ring_queue *queue = CONTAINER_OF(node, struct ring_queue, in_active);
        atomic_store_explicit(&queue->view.header->daemon_asleep, 0, memory_order_relaxed);
    }
}

/* Active rings stay so, and are polled again when the engine wakes for a caller that is due. */
static bool source_sleep(struct engine_source *source) {
    struct rings *rings = CONTAINER_OF(source, struct rings, source);
    answer(rings);
    for (struct list_node *node = rings->active.first; node != NULL; node = node->next) {
        if (!ask_for_wakeup(CONTAINER_OF(node, struct ring_queue, in_active))) {
            source_woke(source);
            return false;
        }
    }
    return true;
}

struct engine_source ring_poller_source(int epoll_fd) {
    return (struct engine_source){source_poll, source_sleep, source_woke, epoll_fd};
}

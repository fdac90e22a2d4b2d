/* A ring is either active, and polled on every turn, or parked, and costs nothing until its client writes to
 * its wake socket. Each such socket is in two epoll sets. The engine sleeps on one. The loop thread watches
 * the other and raises a flag, so that a spinning engine learns of a wakeup without asking the kernel. */
#include "daemon/front/shm/rings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "daemon/front/service.h"

enum {
    TURN_WORK = 256,         /* entries taken before the engine goes back to its device */
    ALWAYS_ACTIVE = 16,      /* this few rings are cheaper to poll than to park */
    PARK_AFTER_NS = 5000000, /* of idleness, for the rest */
    EVENTS_AT_ONCE = 64,
};

struct rings {
    /* Engine thread. */
    struct engine_source source;
    struct ring_context context;
    struct list active;
    size_t active_count;
    bool drain_posted;

    /* From the loop thread to the engine thread. */
    atomic_bool rung, draining;
    _Atomic(enum status) refusal;
    _Atomic(struct rings_recall *) recalls;
    struct region_table regions;

    /* Loop thread. */
    struct service *service;
    struct list all;
    int loop_fd;
    uv_poll_t watcher;
    struct letter drain_letter;
    void (*drained)(void *context);
    void *drained_context;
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
    if (queue->rung)
        ring_clear_wakeups(queue->wake_fd);
    queue->rung = false;

    _Atomic uint32_t *asleep = &queue->view.header->daemon_asleep;
    atomic_store_explicit(asleep, 1, memory_order_relaxed);
    ring_fence(); /* the flag, before the last look */
    if (!ring_queue_has_entry(queue))
        return true;
    atomic_store_explicit(asleep, 0, memory_order_relaxed);
    return false;
}

static void activate_rung(struct rings *rings, uint64_t now_ns) {
    if (!atomic_load_explicit(&rings->rung, memory_order_relaxed) || !atomic_exchange(&rings->rung, false))
        return;
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(rings->source.fd, events, EVENTS_AT_ONCE, 0);
    if (count == EVENTS_AT_ONCE || count < 0)
        atomic_store(&rings->rung, true);
    for (int i = 0; i < count; i++) {
        struct ring_queue *queue = events[i].data.ptr;
        queue->rung = true;
        if (!queue->active) {
            queue->taken_ns = now_ns;
            activate(rings, queue);
        }
    }
}

static void let_go(struct rings *rings, struct rings_recall *recall) {
    struct ring_queue *queue = recall->queue;
    if (queue != NULL && queue->active)
        deactivate(rings, queue);

    if (queue != NULL && (queue->answered != queue->taken || queue->answering))
        queue->on_last_answer = &recall->returned;
    else if (queue == NULL && recall->region->ring_holds != 0)
        recall->region->on_last_hold = &recall->returned;
    else
        mailbox_post(rings->context.mailbox, &recall->returned);
}

static void read_recalls(struct rings *rings) {
    if (atomic_load_explicit(&rings->recalls, memory_order_relaxed) == NULL)
        return;
    struct rings_recall *next;
    for (struct rings_recall *recall = atomic_exchange(&rings->recalls, NULL); recall; recall = next) {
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
    if (rings->context.unanswered == 0 && rings->context.refusal != STATUS_OK && !rings->drain_posted &&
        atomic_load(&rings->draining)) {
        rings->drain_posted = true;
        mailbox_post(rings->context.mailbox, &rings->drain_letter);
    }
}

static bool source_poll(struct engine_source *source, const struct catalog *catalog, uint64_t now_ns) {
    struct rings *rings = CONTAINER_OF(source, struct rings, source);
    rings->context.scope.catalog = catalog;
    rings->context.refusal = atomic_load(&rings->refusal);
    answer(rings);
    activate_rung(rings, now_ns);
    read_recalls(rings);
    bool active = take_turns(rings, now_ns);
    answer(rings);
    return active;
}

static void source_woke(struct engine_source *source) {
    struct rings *rings = CONTAINER_OF(source, struct rings, source);
    atomic_store(&rings->rung, true);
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

static void on_wakeup(uv_poll_t *watcher, int status, int events) {
    (void)status, (void)events;
    struct rings *rings = CONTAINER_OF(watcher, struct rings, watcher);
    struct epoll_event edges[EVENTS_AT_ONCE];
    if (epoll_wait(rings->loop_fd, edges, EVENTS_AT_ONCE, 0) <= 0)
        return;
    atomic_store(&rings->rung, true);
    engine_wake(rings->service->engine);
}

static void on_drained(struct letter *letter) {
    struct rings *rings = CONTAINER_OF(letter, struct rings, drain_letter);
    if (rings->drained != NULL)
        rings->drained(rings->drained_context);
}

static void destroy(struct rings *rings) {
    if (rings->source.fd >= 0)
        close(rings->source.fd);
    if (rings->loop_fd >= 0)
        close(rings->loop_fd);
    free(rings);
}

bool rings_open(struct service *service, struct rings **rings, struct error *error) {
    struct rings *made = calloc(1, sizeof *made);
    if (made == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory for the table of regions");
    made->source =
        (struct engine_source){source_poll, source_sleep, source_woke, epoll_create1(EPOLL_CLOEXEC)};
    made->loop_fd = epoll_create1(EPOLL_CLOEXEC);
    if (made->source.fd < 0 || made->loop_fd < 0 ||
        uv_poll_init(service->loop, &made->watcher, made->loop_fd) != 0) {
        error_set(error, STATUS_OVERLOADED, "cannot make an epoll descriptor: %s", strerror(errno));
        destroy(made);
        return false;
    }
    uv_poll_start(&made->watcher, UV_READABLE, on_wakeup);
    made->service = service;
    made->context.mailbox = service->mailbox;
    made->context.scope.regions = &made->regions;
    made->context.scope.tensor_bytes = service->options->limits.tensor_bytes;
    made->drain_letter.deliver = on_drained;
    *rings = made;
    return true;
}

static void on_closed(uv_handle_t *handle) {
    destroy(CONTAINER_OF(handle, struct rings, watcher));
}

void rings_close(struct rings *rings) {
    rings->drained = NULL;
    uv_close((uv_handle_t *)&rings->watcher, on_closed);
}

struct engine_source *rings_source(struct rings *rings) {
    return &rings->source;
}

struct region_table *rings_regions(struct rings *rings) {
    return &rings->regions;
}

void rings_drain(struct rings *rings, void (*drained)(void *context), void *context) {
    rings->drained = drained;
    rings->drained_context = context;
    if (atomic_load(&rings->refusal) == STATUS_OK)
        atomic_store(&rings->refusal, STATUS_UNAVAILABLE);
    atomic_store(&rings->draining, true);
    engine_wake(rings->service->engine);
}

void rings_fail(struct rings *rings) {
    atomic_store(&rings->refusal, STATUS_DEVICE_FAILED);
    for (struct list_node *node = rings->all.first; node != NULL; node = node->next)
        atomic_store(&CONTAINER_OF(node, struct ring_queue, in_all)->view.header->failed, 1);
}

static void unwatch(struct rings *rings, const struct ring_queue *queue) {
    epoll_ctl(rings->source.fd, EPOLL_CTL_DEL, queue->wake_fd, NULL);
    epoll_ctl(rings->loop_fd, EPOLL_CTL_DEL, queue->wake_fd, NULL);
}

bool rings_add(struct rings *rings, struct ring_queue *queue, struct error *error) {
    queue->context = &rings->context;
    /* Edge-triggered, and read only when the ring is parked: a client that floods its socket fills it. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = queue};
    if (epoll_ctl(rings->loop_fd, EPOLL_CTL_ADD, queue->wake_fd, &event) != 0 ||
        epoll_ctl(rings->source.fd, EPOLL_CTL_ADD, queue->wake_fd, &event) != 0) {
        error_set(error, STATUS_OVERLOADED, "cannot watch another ring: %s; try again shortly",
                  strerror(errno));
        unwatch(rings, queue);
        return false;
    }
    list_append(&rings->all, &queue->in_all);
    return true;
}

static void send_recall(struct rings *rings, struct rings_recall *recall) {
    recall->next = atomic_load(&rings->recalls);
    while (!atomic_compare_exchange_weak(&rings->recalls, &recall->next, recall)) {
    }
    engine_wake(rings->service->engine);
}

void rings_recall_queue(struct rings *rings, struct ring_queue *queue, struct rings_recall *recall) {
    unwatch(rings, queue);
    list_remove(&rings->all, &queue->in_all);
    atomic_store(&queue->flow.cancelled, true);
    recall->queue = queue;
    recall->region = NULL;
    send_recall(rings, recall);
}

void rings_recall_region(struct rings *rings, struct region *region, struct rings_recall *recall) {
    region_table_remove(&rings->regions, region);
    recall->queue = NULL;
    recall->region = region;
    send_recall(rings, recall);
}

#include "daemon/front/shm/rings.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

static void on_wakeup(uv_poll_t *watcher, int status, int events) {
    (void)status, (void)events;
    struct rings *rings = CONTAINER_OF(watcher, struct rings, watcher);
    struct epoll_event edges[64];
    if (epoll_wait(rings->loop_fd, edges, COUNT_OF(edges), 0) <= 0)
        return;
    atomic_store(&rings->woken, true);
    engine_wake(rings->service->engine);
}

bool rings_open(struct rings *rings, struct service *service, struct error *error) {
    rings->source = ring_poller_source(epoll_create1(EPOLL_CLOEXEC));
    rings->loop_fd = epoll_create1(EPOLL_CLOEXEC);
    if (rings->source.fd < 0 || rings->loop_fd < 0 ||
        uv_poll_init(service->loop, &rings->watcher, rings->loop_fd) != 0)
        return error_set(error, STATUS_OVERLOADED, "cannot make an epoll descriptor: %s", strerror(errno));
    uv_poll_start(&rings->watcher, UV_READABLE, on_wakeup);
    rings->service = service;
    rings->context.loop_queue = &service->loop_queue;
    rings->context.scope.regions = &rings->regions;
    rings->context.scope.tensor_bytes = service->options->limits.tensor_bytes;
    return true;
}

void rings_close(struct rings *rings) {
    uv_close((uv_handle_t *)&rings->watcher, NULL);
    close(rings->source.fd);
    close(rings->loop_fd);
}

void rings_refuse(struct rings *rings, enum status status) {
    atomic_store(&rings->refusal, status);
    for (struct list_node *node = rings->all.first; node != NULL && status == STATUS_DEVICE_FAILED;
         node = node->next)
        atomic_store(&CONTAINER_OF(node, struct ring_queue, in_all)->view.header->failed, 1);
    if (rings->service->engine != NULL)
        engine_wake(rings->service->engine);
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

void rings_recall(struct rings *rings, struct shm_recall *recall) {
    if (recall->queue != NULL) {
        unwatch(rings, recall->queue);
        list_remove(&rings->all, &recall->queue->in_all);
        atomic_store(&recall->queue->flow.cancelled, true);
    } else {
        region_table_remove(&rings->regions, recall->region);
    }
    recall->next = atomic_load(&rings->recalls);
    while (!atomic_compare_exchange_weak(&rings->recalls, &recall->next, recall))
        continue;
    engine_wake(rings->service->engine);
}

#include "daemon/front/socket/haul.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "proto/arithmetic.h"
#include "proto/clock.h"

enum {
    ON_DECK = 2,          /* turns that wait on workers, so that a place is taken again without the loop */
    SHARED_MS = 20,       /* transfers of two connections within this time count as side by side */
    PATIENCE_NS = 300000, /* a worker waits for its client so long, and a nanosecond for each byte moved */
};

void haul_queue_init(struct haul_queue *queue, struct service *service) {
    *queue = (struct haul_queue){.service = service};
    sem_init(&queue->places, 0, (unsigned)service->options->copy_threads);
}

bool haul_is_due(struct haul_queue *queue, const void *asker) {
    uint64_t now_ms = uv_now(queue->service->loop);
    if (asker != queue->last_asker && now_ms < queue->last_asked_ms + SHARED_MS)
        queue->shared_until_ms = now_ms + SHARED_MS;
    queue->last_asker = asker;
    queue->last_asked_ms = now_ms;
    return queue->service->options->copy_threads > 0 && now_ms < queue->shared_until_ms;
}

static bool await_client(const struct haul *haul, uint64_t began_ns) {
    uint64_t end_ns = began_ns + PATIENCE_NS + haul->moved_bytes, now_ns = clock_now_ns();
    struct pollfd socket = {.fd = haul->fd, .events = haul->outward ? POLLOUT : POLLIN};
    return now_ns < end_ns &&
           ppoll(&socket, 1, &(struct timespec){.tv_nsec = (long)(end_ns - now_ns)}, NULL) > 0;
}

static void consume(struct msghdr *message, size_t bytes) {
    while (bytes > 0) {
        struct iovec *piece = message->msg_iov;
        size_t step = least(bytes, piece->iov_len);
        *piece = (struct iovec){(char *)piece->iov_base + step, piece->iov_len - step};
        bytes -= step;
        if (piece->iov_len == 0)
            message->msg_iov++, message->msg_iovlen--;
    }
}

/* With no room for control messages, the kernel closes any descriptor that the client sent. */
static void move(struct haul *haul) {
    struct msghdr message = {.msg_iov = haul->pieces, .msg_iovlen = haul->piece_count};
    uint64_t began_ns = clock_now_ns();
    while (message.msg_iovlen > 0) {
        ssize_t moved =
            haul->outward ? sendmsg(haul->fd, &message, MSG_NOSIGNAL) : recvmsg(haul->fd, &message, 0);
        if (moved > 0) {
            haul->moved_bytes += (size_t)moved;
            consume(&message, (size_t)moved);
        } else if (moved == 0 || errno != EAGAIN || !await_client(haul, began_ns)) {
            return;
        }
    }
}

static void move_on_worker(uv_work_t *work) {
    struct haul *haul = CONTAINER_OF(work, struct haul, work);
    while (sem_wait(&haul->queue->places) != 0) {
    }
    move(haul);
    sem_post(&haul->queue->places);
}

static void on_moved(uv_work_t *work, int status);

static void run_next(struct haul_queue *queue) {
    if (queue->waiting.first == NULL || queue->running == queue->service->options->copy_threads + ON_DECK)
        return;
    struct haul *haul = CONTAINER_OF(queue->waiting.first, struct haul, in_queue);
    list_remove(&queue->waiting, &haul->in_queue);
    haul->waited_ms = uv_now(queue->service->loop) - haul->queued_ms;
    queue->running++;
    uv_queue_work(queue->service->loop, &haul->work, move_on_worker, on_moved);
}

static void on_moved(uv_work_t *work, int status) {
    (void)status;
    struct haul *haul = CONTAINER_OF(work, struct haul, work);
    haul->queue->running--;
    run_next(haul->queue);
    haul->done(haul);
    free(haul);
}

void haul_start(struct haul_queue *queue, struct haul *haul) {
    haul->queue = queue;
    haul->queued_ms = uv_now(queue->service->loop);
    list_append(&queue->waiting, &haul->in_queue);
    run_next(queue);
}

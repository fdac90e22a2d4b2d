#include "daemon/front/transfer/haul.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "proto/arithmetic.h"
#include "proto/clock.h"

enum {
    LEAST_BYTES = 512 << 10, /* fewer are not worth a turn */
    MOST_BYTES = 4 << 20,
    AHEAD_FACTOR = 4,     /* a haul takes memory for so many times the bytes that have come, until it ends */
    ON_DECK = 2,          /* turns that wait on workers, so that a place is taken again without the loop */
    SHARED_MS = 20,       /* transfers of two connections within this time count as side by side */
    PATIENCE_NS = 300000, /* a worker waits for its client so long, and a nanosecond for each byte moved */
};

void haul_queue_init(struct haul_queue *queue, uv_loop_t *loop, size_t threads) {
    *queue =
        (struct haul_queue){.errands = {.loop = loop, .running_max = threads + ON_DECK}, .threads = threads};
    sem_init(&queue->places, 0, (unsigned)threads);
}

static bool is_due(struct haul_queue *queue, const void *asker, size_t bytes) {
    if (bytes < LEAST_BYTES)
        return false;
    uint64_t now_ms = uv_now(queue->errands.loop);
    if (asker != queue->last_asker && now_ms < queue->last_asked_ms + SHARED_MS)
        queue->shared_until_ms = now_ms + SHARED_MS;
    queue->last_asker = asker;
    queue->last_asked_ms = now_ms;
    return queue->threads > 0 && now_ms < queue->shared_until_ms;
}

/* NULL if the loop should move the bytes. */
static struct haul *create_if_due(struct haul_queue *queue, const void *asker, size_t bytes) {
    struct haul *haul = is_due(queue, asker, bytes) ? calloc(1, sizeof *haul) : NULL;
    if (haul != NULL)
        haul->queue = queue;
    return haul;
}

size_t haul_list_pieces(struct iovec *pieces, size_t most, haul_piece_fn *piece_at, const void *source,
                        size_t offset, size_t bytes) {
    size_t count = 0;
    for (size_t end = offset + bytes; offset < end && count < most; count++) {
        pieces[count] = piece_at(source, offset);
        pieces[count].iov_len = least(pieces[count].iov_len, end - offset);
        offset += pieces[count].iov_len;
    }
    return count;
}

static struct iovec tensor_piece(const void *tensor, size_t offset) {
    return tensor_span(tensor, offset);
}

struct haul *haul_in(struct haul_queue *queue, const void *asker, struct tensor *tensor, size_t offset,
                     uint64_t bytes) {
    bytes = least(least(bytes, AHEAD_FACTOR * offset), MOST_BYTES);
    struct haul *haul = create_if_due(queue, asker, bytes);
    if (haul == NULL || !tensor_reserve_ahead(tensor, offset + bytes)) {
        free(haul);
        return NULL;
    }
    haul->piece_count = haul_list_pieces(haul->pieces, HAUL_PIECES_MAX, tensor_piece, tensor, offset, bytes);
    return haul;
}

struct haul *haul_out(struct haul_queue *queue, const void *asker, haul_piece_fn *piece_at,
                      const void *source, size_t offset, uint64_t bytes) {
    bytes = least(bytes, MOST_BYTES);
    struct haul *haul = create_if_due(queue, asker, bytes);
    if (haul == NULL)
        return NULL;
    haul->outward = true;
    haul->piece_count = haul_list_pieces(haul->pieces, HAUL_PIECES_MAX, piece_at, source, offset, bytes);
    return haul;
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

static void move_on_worker(struct errand *errand) {
    struct haul *haul = CONTAINER_OF(errand, struct haul, errand);
    while (sem_wait(&haul->queue->places) != 0) {
    }
    haul->waited_ms = (clock_now_ns() - haul->queued_ns) / 1000000;
    move(haul);
    sem_post(&haul->queue->places);
}

static void on_moved(struct errand *errand) {
    struct haul *haul = CONTAINER_OF(errand, struct haul, errand);
    haul->done(haul);
    free(haul);
}

void haul_start(struct haul *haul, int fd, void (*done)(struct haul *), void *context) {
    haul->fd = fd;
    haul->done = done;
    haul->context = context;
    haul->queued_ns = clock_now_ns();
    errand_start(&haul->errand, &haul->queue->errands, move_on_worker, on_moved);
}

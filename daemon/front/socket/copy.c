#include "daemon/front/socket/copy.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "proto/clock.h"

enum {
    LEAST_BYTES = 512 << 10, /* fewer are not worth a job */
    PIECES_MAX = 16,         /* chunks, after which other connections have their turn */
    QUEUED_JOBS = 2,         /* that wait on workers, so that the next starts without the loop */
    SHARED_MS = 20,          /* transfers of two connections within this time count as side by side */
    CLIENT_WAIT_NS = 300000, /* a worker waits for its client so long, and a nanosecond for each byte moved */
};

struct copy_job {
    struct work_item work;
    struct copy_queue *queue;
    struct exchange *exchange;
    copy_done_fn *done;
    int fd;
    bool outward;
    struct iovec pieces[PIECES_MAX];
    size_t piece_count, moved_bytes;
};

void copy_queue_init(struct copy_queue *queue, uv_loop_t *loop, size_t threads) {
    *queue =
        (struct copy_queue){.work = {.loop = loop, .running_max = threads + QUEUED_JOBS}, .threads = threads};
    sem_init(&queue->free_threads, 0, (unsigned)threads);
}

static bool others_are_copying(struct copy_queue *queue, int fd) {
    uint64_t now_ms = uv_now(queue->work.loop);
    if (fd != queue->last_fd && now_ms < queue->last_asked_ms + SHARED_MS)
        queue->shared_until_ms = now_ms + SHARED_MS;
    queue->last_fd = fd;
    queue->last_asked_ms = now_ms;
    return now_ms < queue->shared_until_ms;
}

static bool await_client(const struct copy_job *job, uint64_t began_ns) {
    uint64_t end_ns = began_ns + CLIENT_WAIT_NS + job->moved_bytes, now_ns = clock_now_ns();
    struct pollfd socket = {.fd = job->fd, .events = job->outward ? POLLOUT : POLLIN};
    return now_ns < end_ns &&
           ppoll(&socket, 1, &(struct timespec){.tv_nsec = (long)least(end_ns - now_ns, 999999999)}, NULL) >
               0;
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
static void copy_on_worker(struct work_item *work) {
    struct copy_job *job = CONTAINER_OF(work, struct copy_job, work);
    struct msghdr message = {.msg_iov = job->pieces, .msg_iovlen = job->piece_count};
    while (sem_wait(&job->queue->free_threads) != 0)
        continue;
    for (uint64_t began_ns = clock_now_ns(); message.msg_iovlen > 0;) {
        ssize_t moved =
            job->outward ? sendmsg(job->fd, &message, MSG_NOSIGNAL) : recvmsg(job->fd, &message, 0);
        if (moved > 0) {
            job->moved_bytes += (size_t)moved;
            consume(&message, (size_t)moved);
        } else if (moved == 0 || errno != EAGAIN || !await_client(job, began_ns)) {
            break;
        }
    }
    sem_post(&job->queue->free_threads);
}

static void on_copied(struct work_item *work) {
    struct copy_job *job = CONTAINER_OF(work, struct copy_job, work);
    job->done(job->exchange, job->moved_bytes);
    free(job);
}

bool copy_start(struct copy_queue *queue, int fd, struct exchange *exchange, bool outward, size_t offset,
                copy_done_fn *done) {
    size_t end = outward ? exchange_reply_bytes(exchange) : exchange->memory.body.bytes;
    bool is_due = end - offset >= LEAST_BYTES && queue->threads > 0 && others_are_copying(queue, fd);
    struct copy_job *job = is_due ? malloc(sizeof *job) : NULL;
    if (job == NULL)
        return false;
    *job =
        (struct copy_job){.queue = queue, .exchange = exchange, .done = done, .fd = fd, .outward = outward};
    for (; offset < end && job->piece_count < PIECES_MAX; offset += job->pieces[job->piece_count++].iov_len)
        job->pieces[job->piece_count] =
            outward ? exchange_reply_span(exchange, offset) : tensor_span(&exchange->memory.body, offset);
    exchange_hold(exchange);
    work_start(&job->work, &queue->work, copy_on_worker, on_copied);
    return true;
}

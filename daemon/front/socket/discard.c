#include "daemon/front/socket/discard.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "proto/arithmetic.h"
#include "proto/attributes.h"
#include "proto/clock.h"

enum {
    /* Each refusal costs the loop a little, and its client may ask again at once. More workers would turn
     * refusals round faster, at the expense of the requests that were admitted. */
    WORKERS_MAX = 2,
    READ_BYTES = 64 << 10,
    TURN_NS = 5000000,
    PAUSE_MS = 1, /* waited for a client to fill the socket again, once it has filled it at all */
};

struct discard {
    uv_work_t work;
    struct discard_queue *queue;
    struct list_node in_queue;
    int fd;
    uint64_t wanted_bytes, dropped_bytes;
    bool at_end;
    discard_done_fn *done;
    void *context;
};

static bool more_comes(const struct discard *job) {
    return job->dropped_bytes >= READ_BYTES &&
           poll(&(struct pollfd){.fd = job->fd, .events = POLLIN}, 1, PAUSE_MS) > 0;
}

static void drop_on_worker(uv_work_t *work) {
    struct discard *job = work->data;
    char dropped[READ_BYTES];
    uint64_t end_ns = clock_now_ns() + TURN_NS;
    do {
        ssize_t got =
            recv(job->fd, dropped, least(sizeof dropped, job->wanted_bytes - job->dropped_bytes), 0);
        if (got > 0)
            job->dropped_bytes += (uint64_t)got;
        else if (got == 0 || (errno != EAGAIN && errno != EINTR))
            job->at_end = true;
        else if (!more_comes(job))
            break;
    } while (!job->at_end && job->dropped_bytes < job->wanted_bytes && clock_now_ns() < end_ns);
}

static void on_dropped(uv_work_t *work, int status);

static void run_next(struct discard_queue *queue, uv_loop_t *loop) {
    if (queue->waiting.first == NULL || queue->running == WORKERS_MAX)
        return;
    struct discard *job = CONTAINER_OF(queue->waiting.first, struct discard, in_queue);
    list_remove(&queue->waiting, &job->in_queue);
    queue->running++;
    uv_queue_work(loop, &job->work, drop_on_worker, on_dropped);
}

static void on_dropped(uv_work_t *work, int status) {
    (void)status;
    struct discard *job = work->data;
    job->queue->running--;
    run_next(job->queue, work->loop);
    job->done(job->context, job->dropped_bytes, job->at_end);
    free(job);
}

bool discard_start(struct discard_queue *queue, uv_loop_t *loop, int fd, uint64_t bytes,
                   discard_done_fn *done, void *context) {
    struct discard *job = malloc(sizeof *job);
    if (job == NULL)
        return false;
    *job = (struct discard){
        .work.data = job, .queue = queue, .fd = fd, .wanted_bytes = bytes, .done = done, .context = context};
    list_append(&queue->waiting, &job->in_queue);
    run_next(queue, loop);
    return true;
}

#include "daemon/front/transfer/discard.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#include "daemon/front/service.h"
#include "daemon/front/transfer/sink.h"
#include "daemon/support/core_limit.h"
#include "proto/clock.h"

enum {
    WORKERS_MAX = 2,
    TURN_NS = 5000000,
    BURST_NS = 20000000,   /* a refusal now and then is not held back at all */
    CREDIT_NS = 100000000, /* how far others may run ahead of the allowance; the hasty make it up */
    LOOP_NS = 100000,      /* what a turn and its refusal cost the loop, roughly */
    RECHECK_MS = 2,        /* whether accepted work still needs the cores */
    GRACE_MS = 2,  /* in which a client that has seen its refusal may hang up, and spare us the rest */
    REFILL_MS = 1, /* waited for a client to fill the socket again, once it has filled it at all */
    FILLED_BYTES = 64 << 10,
    PATIENT_MS = 50,
    FIRST_TURNS = 4,
    TAIL_BYTES = 8 << 20,
    TAIL_STEP_BYTES = 256 << 10, /* dropped in the turn before, or the client is only trickling */
};

static uint64_t thread_time_ns(void) {
    struct timespec time = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (uint64_t)time.tv_sec * 1000000000U + (uint64_t)time.tv_nsec;
}

static bool more_comes(const struct discard *job) {
    return job->dropped_bytes >= FILLED_BYTES &&
           poll(&(struct pollfd){.fd = job->fd, .events = POLLIN}, 1, REFILL_MS) > 0;
}

static void drop_on_worker(uv_work_t *work) {
    struct discard *job = CONTAINER_OF(work, struct discard, work);
    struct sink sink = {0};
    uint64_t began_ns = thread_time_ns(), end_ns = clock_now_ns() + TURN_NS;
    if (job->turns == 1 && job->buffer_bytes != 0)
        (void)setsockopt(job->fd, SOL_SOCKET, SO_RCVBUF, &job->buffer_bytes, sizeof job->buffer_bytes);
    do {
        ssize_t got = sink_drop(&sink, job->fd, job->wanted_bytes - job->dropped_bytes);
        if (got > 0)
            job->dropped_bytes += (uint64_t)got;
        else if (got == 0 || (errno != EAGAIN && errno != EINTR))
            job->at_end = true;
        else if (!more_comes(job))
            break;
    } while (!job->at_end && job->dropped_bytes < job->wanted_bytes && clock_now_ns() < end_ns);
    sink_close(&sink);
    job->spent_ns = thread_time_ns() - began_ns;
}

/* When this is false, finishing a skip is the way to more work: its client's next request will be let in. */
static bool has_accepted_work(const struct service *service, uint64_t now_ns) {
    return (service->pool != NULL && pool_is_busy(service->pool)) ||
           (service->status == HEALTH_READY && engine_vitals(service->engine, now_ns).slice_age_ns > 0);
}

static void on_dropped(uv_work_t *work, int status);
static void on_pause_over(uv_timer_t *pause);

static struct discard *first_if_due(struct discard_queue *queue, const struct list *line, bool charged) {
    if (line->first == NULL)
        return NULL;
    struct discard *job = CONTAINER_OF(line->first, struct discard, in_line);
    job->waited_ms = uv_now(queue->service->loop) - job->queued_ms;
    /* The hasty have credit too after another line's turn, so they cannot starve. */
    bool on_credit = line != &queue->lines[DISCARD_HASTY] || queue->last_served != DISCARD_HASTY;
    uint64_t credit_ns = on_credit ? CREDIT_NS : 0;
    bool is_due = (job->turns > 1 || job->waited_ms >= GRACE_MS) &&
                  allowance_is_left(&queue->allowance, clock_now_ns() + credit_ns);
    return !charged || is_due ? job : NULL;
}

static struct discard *choose(struct discard_queue *queue, bool charged) {
    struct discard *job = first_if_due(queue, &queue->tails, charged);
    for (unsigned step = 1; job == NULL && step <= DISCARD_MANNERS; step++) {
        enum discard_manner manner = (queue->last_served + step) % DISCARD_MANNERS;
        job = first_if_due(queue, &queue->lines[manner], charged);
        if (job != NULL)
            queue->last_served = manner;
    }
    return job;
}

static bool has_waiting(const struct discard_queue *queue) {
    bool found = queue->tails.first != NULL;
    for (size_t manner = 0; manner < DISCARD_MANNERS; manner++)
        found |= queue->lines[manner].first != NULL;
    return found;
}

static void run_due(struct discard_queue *queue) {
    while (has_waiting(queue) && queue->running < WORKERS_MAX) {
        bool charged = has_accepted_work(queue->service, clock_now_ns());
        struct discard *job = choose(queue, charged);
        if (job == NULL) {
            if (!uv_is_active((uv_handle_t *)&queue->pause))
                uv_timer_start(&queue->pause, on_pause_over, RECHECK_MS, 0);
            return;
        }
        list_remove(job->line, &job->in_line);
        job->running = true;
        job->charged = charged;
        queue->running++;
        uv_queue_work(queue->service->loop, &job->work, drop_on_worker, on_dropped);
    }
}

static void on_pause_over(uv_timer_t *pause) {
    run_due(CONTAINER_OF(pause, struct discard_queue, pause));
}

static void on_dropped(uv_work_t *work, int status) {
    (void)status;
    struct discard *job = CONTAINER_OF(work, struct discard, work);
    struct discard_queue *queue = job->queue;
    /* The loop is one thread however many cores there are, so its part counts as if it took them all. */
    if (job->charged)
        allowance_spend(&queue->allowance, job->spent_ns + LOOP_NS * queue->cores, clock_now_ns());
    queue->running--;
    job->active = false;
    job->done(job);
    run_due(queue);
}

enum discard_manner discard_manner_of(uint64_t idle_since_ms, uint64_t now_ms) {
    if (idle_since_ms == 0)
        return DISCARD_NEW;
    return now_ms - idle_since_ms >= PATIENT_MS ? DISCARD_PATIENT : DISCARD_HASTY;
}

void discard_start(struct discard *job, struct discard_queue *queue, int fd, uint64_t bytes,
                   enum discard_manner manner) {
    bool goes_on = job->wanted_bytes - job->dropped_bytes == bytes;
    uint64_t turns = goes_on ? job->turns + 1 : 1;
    struct list *line = &queue->lines[turns <= FIRST_TURNS ? manner : DISCARD_HASTY];
    if (goes_on && bytes <= TAIL_BYTES && job->dropped_bytes >= TAIL_STEP_BYTES)
        line = &queue->tails;
    *job = (struct discard){.done = job->done,
                            .buffer_bytes = job->buffer_bytes,
                            .active = true,
                            .queue = queue,
                            .line = line,
                            .fd = fd,
                            .turns = turns,
                            .wanted_bytes = bytes,
                            .queued_ms = uv_now(queue->service->loop)};
    list_append(job->line, &job->in_line);
    run_due(queue);
}

void discard_cancel(struct discard *job) {
    if (!job->active || job->running)
        return;
    list_remove(job->line, &job->in_line);
    job->active = false;
}

void discard_queue_open(struct discard_queue *queue, struct service *service) {
    uint64_t cores = core_limit_count();
    struct allowance allowance = {.percent = service->options->limits.skip_percent * cores,
                                  .burst_ns = BURST_NS};
    *queue = (struct discard_queue){.service = service, .cores = cores, .allowance = allowance};
    uv_timer_init(service->loop, &queue->pause);
}

void discard_queue_close(struct discard_queue *queue) {
    uv_close((uv_handle_t *)&queue->pause, NULL);
}

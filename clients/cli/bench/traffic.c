#include "clients/cli/bench/traffic.h"

#include <math.h>
#include <string.h>

#include "clients/cli/pace.h"
#include "proto/clock.h"

enum { BEHIND_MAX_NS = 1000000000, STOP_CHECK_NS = 100000000 };

/* A stretch of traffic. It ends when `count` requests were answered, or when it may send no more. */
struct phase {
    uint64_t count;
    uint64_t end_ns;
    uint64_t start_ns;
    double rate; /* of all clients; 0 for a closed loop */
    bool timed;
    uint64_t sent, collected;
};

/* The clients take the schedule's moments in turn. */
static uint64_t due_ns(const struct traffic *traffic, const struct phase *phase) {
    if (phase->rate == 0)
        return 0;
    uint64_t moment = phase->sent * (uint64_t)traffic->slots.settings->clients + traffic->client + 1;
    return phase->start_ns + pace_moment_ns(moment, phase->rate, traffic->slots.settings->irregular);
}

static bool send_next(struct cli *cli, struct traffic *traffic, struct phase *phase, uint64_t sent_ns) {
    struct slot *slot = &traffic->slots.slot[traffic->next_sent];
    traffic->next_sent = traffic->next_sent + 1 == traffic->slots.count ? 0 : traffic->next_sent + 1;
    phase->sent++;
    slot->sent_ns = sent_ns;
    return cli_check(cli, mmd_submit(cli->client, &slot->request));
}

/* Collects the oldest request. With `until_ns`, it is no failure if its answer has not come by then. */
static bool collect(struct cli *cli, struct traffic *traffic, struct phase *phase, uint64_t now_ns,
                    uint64_t until_ns) {
    mmd_result result;
    result.size = sizeof result;
    int64_t wait_us = until_ns != 0 ? (int64_t)((until_ns - now_ns) / 1000 + 1) : cli_wait_us(cli);
    mmd_status status = mmd_wait(cli->client, &result, wait_us);
    uint64_t answered_ns = clock_now_ns();
    if (status == MMD_PENDING && until_ns != 0)
        return true;
    if (!cli_check(cli, status))
        return false;

    struct slot *slot = &traffic->slots.slot[traffic->next_collected];
    traffic->next_collected =
        traffic->next_collected + 1 == traffic->slots.count ? 0 : traffic->next_collected + 1;
    phase->collected++;
    if (phase->timed) {
        histogram_add(&traffic->measured->latencies, answered_ns - slot->sent_ns);
        traffic->measured->rows += slot->request.m;
    }
    bool right = slots_check_and_change(cli, &traffic->slots, slot, &result);
    /* Also a barrier: the stores that changed the rows finish here, and not in the next request's time. */
    atomic_fetch_add(&traffic->measured->progress, phase->timed ? 1 : 0);
    return right;
}

static bool may_send(const struct traffic *traffic, const struct phase *phase, uint64_t now_ns) {
    if (phase->sent == phase->count || atomic_load_explicit(traffic->stop, memory_order_relaxed))
        return false;
    return now_ns < phase->end_ns || (phase->timed && phase->sent == 0);
}

static bool drive(struct cli *cli, struct traffic *traffic, struct phase *phase) {
    uint64_t depth = (uint64_t)traffic->slots.settings->depth;
    for (bool ok = true; ok;) {
        uint64_t next_ns = due_ns(traffic, phase);
        uint64_t now_ns = clock_now_ns();
        uint64_t outstanding = phase->sent - phase->collected;
        bool has_next = outstanding < depth && may_send(traffic, phase, now_ns);
        if (has_next && now_ns >= next_ns)
            ok = send_next(cli, traffic, phase, phase->rate > 0 ? next_ns : now_ns);
        else if (outstanding > 0)
            ok = collect(cli, traffic, phase, now_ns, has_next ? next_ns : 0);
        else if (has_next)
            pace_wait_until(next_ns - now_ns > 2 * (uint64_t)STOP_CHECK_NS ? now_ns + STOP_CHECK_NS
                                                                           : next_ns);
        else
            return true;
    }
    return false;
}

bool traffic_prepare(struct cli *cli, struct traffic *traffic, size_t run) {
    slots_prepare(&traffic->slots, run);
    memset(traffic->measured, 0, sizeof *traffic->measured);
    traffic->next_sent = traffic->next_collected = traffic->client % traffic->slots.count;
    return drive(cli, traffic, &(struct phase){.count = traffic->slots.count, .end_ns = UINT64_MAX});
}

static struct phase timed_phase(const struct settings *settings, uint64_t start_ns) {
    struct phase phase = {.count = UINT64_MAX,
                          .end_ns = UINT64_MAX,
                          .start_ns = start_ns,
                          .rate = settings->rate,
                          .timed = true};
    if (settings->requests != 0) {
        phase.count = (uint64_t)settings->requests;
        return phase;
    }
    phase.end_ns = start_ns + (uint64_t)(settings->seconds * 1e9);
    if (settings->rate > 0) {
        phase.count =
            (uint64_t)fmax(1, round(settings->seconds * settings->rate / (double)settings->clients));
        phase.end_ns += BEHIND_MAX_NS + (uint64_t)((double)settings->clients * 1e9 / settings->rate);
    }
    return phase;
}

bool traffic_run(struct cli *cli, struct traffic *traffic, uint64_t start_ns) {
    if (!drive(cli, traffic, &(struct phase){.count = UINT64_MAX, .end_ns = start_ns}))
        return false;
    struct measurements *measured = traffic->measured;
    measured->began_ns = clock_now_ns();
    traffic->slots.checked_rows = 0;
    struct phase phase = timed_phase(traffic->slots.settings, measured->began_ns);
    if (!drive(cli, traffic, &phase))
        return false;
    measured->ended_ns = clock_now_ns();
    measured->checked_rows = traffic->slots.checked_rows;
    if (phase.rate > 0 && !atomic_load(traffic->stop))
        measured->unsent = phase.count - phase.sent;
    return true;
}

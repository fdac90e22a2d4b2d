#include "daemon/core/pace.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
    PERIODS_MIN = 3,
    SPREAD_MAX_NS = 1000000, /* of a steady caller's periods; also at most a tenth of one */
    MARGIN_NS = 100000,      /* around each burst, for the jitter that its periods have not shown */
    WARM_UP_NS = 50000,      /* for the backend */
    OVERSLEEP_MAX_NS = 2000000,

    /* A core that sleeps longer than this loses its caches, or in a virtual machine its host's core, and then
     * takes 0.1 ms more over a request. The timer's slack of 50 µs comes on top. */
    SHORT_SLEEP_NS = 140000,
    FREQUENT_PERIOD_NS = 250000000,
    FREQUENT_PERIODS = 8, /* for which such a caller is still expected */
};

static struct pace_caller *caller_of(struct pace *pace, const void *id, uint64_t now_ns) {
    struct pace_caller *oldest = pace->callers;
    for (struct pace_caller *caller = pace->callers; caller < pace->callers + PACE_CALLERS; caller++) {
        if (caller->id == id)
            return caller;
        if (caller->request_ns < oldest->request_ns)
            oldest = caller;
    }
    *oldest = (struct pace_caller){.id = id, .burst_ns = now_ns, .request_ns = now_ns};
    return oldest;
}

/* An insertion sort, which for so few is quicker than qsort, on the way of a request. */
static uint64_t nth_least(uint64_t *values, size_t count, size_t n) {
    for (size_t i = 1; i < count; i++) {
        uint64_t value = values[i];
        size_t place = i;
        for (; place > 0 && values[place - 1] > value; place--)
            values[place] = values[place - 1];
        values[place] = value;
    }
    return values[n];
}

/* One late burst makes a long period and a short one, so the spread leaves out the worst quarter. */
static void begin_burst(struct pace *pace, struct pace_caller *caller, uint64_t now_ns) {
    uint64_t length_ns = caller->request_ns - caller->burst_ns;
    caller->periods_ns[caller->period_count++ % PACE_PERIODS] = now_ns - caller->burst_ns;
    caller->burst_ns = now_ns;

    size_t count = MIN(caller->period_count, PACE_PERIODS);
    uint64_t values[PACE_PERIODS];
    memcpy(values, caller->periods_ns, sizeof values);
    uint64_t period_ns = nth_least(values, count, count / 2);
    for (size_t i = 0; i < count; i++)
        values[i] = (uint64_t)llabs((long long)(values[i] - period_ns));
    uint64_t spread_ns = nth_least(values, count, count - 1 - count / 4);

    if (count >= PERIODS_MIN && period_ns <= FREQUENT_PERIOD_NS)
        pace->frequent_until_ns = MAX(pace->frequent_until_ns, now_ns + FREQUENT_PERIODS * period_ns);
    bool is_steady = count >= PERIODS_MIN && spread_ns <= MIN(SPREAD_MAX_NS, period_ns / 10);
    caller->burst_ends_ns = is_steady ? now_ns + length_ns + length_ns / 4 + MARGIN_NS : 0;
    caller->earliest_ns = is_steady ? now_ns + period_ns - 2 * spread_ns - MARGIN_NS : 0;
    caller->latest_ns = is_steady ? now_ns + period_ns + 4 * (spread_ns + MARGIN_NS) : 0;
}

uint64_t pace_note_request(struct pace *pace, const void *id, uint64_t now_ns) {
    struct pace_caller *caller = caller_of(pace, id, now_ns);
    if (now_ns - caller->request_ns > pace->spin_ns)
        begin_burst(pace, caller, now_ns);
    caller->request_ns = now_ns;
    return now_ns < caller->burst_ends_ns ? MIN(caller->burst_ends_ns - now_ns, pace->spin_ns)
                                          : pace->spin_ns;
}

/* It rises quickly and falls slowly, to cover most sleeps but not the rare worst. */
void pace_note_wakeup(struct pace *pace, uint64_t wanted_ns, uint64_t now_ns) {
    if (now_ns < wanted_ns)
        return;
    uint64_t late_ns = MIN(now_ns - wanted_ns, OVERSLEEP_MAX_NS);
    if (late_ns > pace->oversleep_ns)
        pace->oversleep_ns += (late_ns - pace->oversleep_ns) / 2;
    else
        pace->oversleep_ns -= (pace->oversleep_ns - late_ns) / 8;
}

uint64_t pace_wake_ns(const struct pace *pace, uint64_t now_ns) {
    uint64_t wake_ns = UINT64_MAX;
    for (const struct pace_caller *caller = pace->callers; caller < pace->callers + PACE_CALLERS; caller++)
        if (now_ns < caller->latest_ns)
            wake_ns = MIN(wake_ns, caller->earliest_ns - WARM_UP_NS - pace->oversleep_ns);
    return wake_ns;
}

uint64_t pace_sleep_limit_ns(const struct pace *pace, uint64_t now_ns) {
    return now_ns < pace->frequent_until_ns ? now_ns + SHORT_SLEEP_NS : UINT64_MAX;
}

/* Learns which callers come at a steady pace, so that the engine can sleep between their requests and be
 * awake for them. Engine thread only; reads no clock.
 *
 * A caller's *burst* is a run of requests with gaps shorter than the engine's spin, and its *period* is the
 * time from the start of one burst to the start of the next. It is *frequent* if its median period is short,
 * and *steady* if its periods agree. */
#ifndef DAEMON_CORE_PACE_H
#define DAEMON_CORE_PACE_H

#include <stdbool.h>
#include <stdint.h>

enum { PACE_CALLERS = 16, PACE_PERIODS = 8 };

struct pace_caller {
    const void *id;
    uint64_t burst_ns, request_ns; /* the start of the last burst, and its last request */
    uint64_t burst_ends_ns;        /* if it is as long as the one before; 0 unless the caller is steady */
    uint64_t periods_ns[PACE_PERIODS];
    uint64_t period_count;
    uint64_t earliest_ns, latest_ns; /* for the next burst; 0 unless the caller is steady */
};

/* Starts with `spin_ns` set and the rest zeroed. */
struct pace {
    uint64_t spin_ns;
    uint64_t oversleep_ns;
    uint64_t frequent_until_ns;
    struct pace_caller callers[PACE_CALLERS]; /* the most recent */
};

/* Returns for how long to spin after this request, at most `spin_ns`. `id` is only compared. */
uint64_t pace_note_request(struct pace *pace, const void *id, uint64_t now_ns);

/* A sleep that was to end at `wanted_ns` has ended, perhaps early. */
void pace_note_wakeup(struct pace *pace, uint64_t wanted_ns, uint64_t now_ns);

/* From when on to be awake for the next caller, which may be in the past; UINT64_MAX if none is expected. One
 * that does not come is not expected again until it has. */
uint64_t pace_wake_ns(const struct pace *pace, uint64_t now_ns);

/* When a sleep must end so that the core stays quick to wake; UINT64_MAX unless a frequent caller is about.
 */
uint64_t pace_sleep_limit_ns(const struct pace *pace, uint64_t now_ns);

#endif

/* Processor time that accrues at a fixed share of the clock, up to a burst. It is spent after the fact, so it
 * can be overdrawn, and is then nothing until the debt is made up. Its holder owns it; it reads no clock. */
#ifndef DAEMON_FRONT_TRANSFER_ALLOWANCE_H
#define DAEMON_FRONT_TRANSFER_ALLOWANCE_H

#include <stdbool.h>
#include <stdint.h>

struct allowance {
    uint64_t percent;  /* of one core; above 0 */
    uint64_t burst_ns; /* of processor time */
    uint64_t full_ns;  /* the moment from which the whole burst is there again */
};

static inline bool allowance_is_left(const struct allowance *allowance, uint64_t now_ns) {
    return allowance->full_ns < now_ns + allowance->burst_ns * 100 / allowance->percent;
}

static inline void allowance_spend(struct allowance *allowance, uint64_t spent_ns, uint64_t now_ns) {
    if (allowance->full_ns < now_ns)
        allowance->full_ns = now_ns;
    allowance->full_ns += spent_ns * 100 / allowance->percent;
}

#endif

#include "clients/cli/pace.h"

#include "proto/clock.h"

/* Covers the timer's slack and a wakeup from a deep idle state. Where sleeps overshoot even this, the delay
 * shows in the latencies, which count from the intended time. */
enum { SPIN_NS = 2000000 };

uint64_t pace_moment_ns(uint64_t moment, double rate, bool irregular) {
    uint64_t hash = moment * moment * moment * 0x9e3779b97f4a7c15;
    return (uint64_t)(((double)moment - (irregular ? (double)hash * 0x1p-64 : 0)) * 1e9 / rate);
}

void pace_wait_until(uint64_t due_ns) {
    for (uint64_t now_ns = clock_now_ns(); now_ns < due_ns; now_ns = clock_now_ns()) {
        if (due_ns - now_ns <= SPIN_NS) {
            clock_spin_once();
            continue;
        }
        uint64_t wake_ns = due_ns - SPIN_NS;
        struct timespec wake = {.tv_sec = (time_t)(wake_ns / 1000000000),
                                .tv_nsec = (long)(wake_ns % 1000000000)};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, NULL);
    }
}

/* The monotonic clock that deadlines are counted on, and one turn of a spin-wait. Any thread. */
#ifndef PROTO_CLOCK_H
#define PROTO_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline uint64_t clock_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

/* Pauses the core. On a machine with too few cores for a client, the loop and the engine to spin at once,
 * it yields instead, because the thread being waited for may need this core. */
void clock_spin_once(void);

#endif

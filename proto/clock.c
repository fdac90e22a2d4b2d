#include "proto/clock.h"

#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

enum { CORES_TO_SPIN = 4 };

/* The process's cores, not the calling thread's: a thread pinned to one core has it to itself. */
static int count_cores(void) {
    cpu_set_t set;
    return sched_getaffinity(getpid(), sizeof set, &set) == 0 ? CPU_COUNT(&set) : CORES_TO_SPIN;
}

void clock_spin_once(void) {
    static atomic_int cores;
    int known = atomic_load_explicit(&cores, memory_order_relaxed);
    if (known == 0) {
        known = count_cores();
        atomic_store_explicit(&cores, known, memory_order_relaxed);
    }
    if (known < CORES_TO_SPIN) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#include "clients/c/process.h"

#include <pthread.h>
#include <stdatomic.h>

static atomic_uint generation, forks;

/* Both before and after, for a buffer that another thread gets in between. */
static void count_fork(void) {
    forks++;
}

static void count_generation(void) {
    generation++;
}

static void install(void) {
    pthread_atfork(count_fork, count_fork, count_generation);
}

void process_watch_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
}

unsigned process_generation(void) {
    return atomic_load_explicit(&generation, memory_order_relaxed);
}

unsigned process_forks(void) {
    return atomic_load_explicit(&forks, memory_order_relaxed);
}

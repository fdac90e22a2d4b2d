#include "clients/python/native/parallel_copy.h"

#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>

#include "proto/arithmetic.h"

/* Enough work to pay for starting a thread. None is kept between calls, where a fork would find it. */
enum { BYTES_PER_HELPER = 3 << 20 };

static bool copy_next(struct parallel_copy *copy) {
    if (atomic_load(&copy->next) * copy->piece_bytes >= copy->bytes)
        return false;
    unsigned piece = atomic_fetch_add(&copy->next, 1);
    size_t offset = piece * copy->piece_bytes;
    if (offset >= copy->bytes)
        return false;
    size_t left = copy->bytes - offset;
    memcpy(copy->to + offset, copy->from + offset, least(left, copy->piece_bytes));
    atomic_store(&copy->copied[piece], true);
    return true;
}

static void *copy_rest(void *copy) {
    while (copy_next(copy)) {
    }
    return NULL;
}

/* A core is left for the caller, and one for the daemon. */
static size_t helpers_for(size_t bytes) {
    cpu_set_t cores;
    size_t wanted = bytes / BYTES_PER_HELPER;
    if (wanted == 0 || sched_getaffinity(0, sizeof cores, &cores) != 0)
        return 0;
    size_t spare = CPU_COUNT(&cores) > 2 ? (size_t)CPU_COUNT(&cores) - 2 : 0;
    wanted = wanted < spare ? wanted : spare;
    return wanted < COPY_HELPERS_MAX ? wanted : COPY_HELPERS_MAX;
}

void parallel_copy_start(struct parallel_copy *copy) {
    size_t wanted = helpers_for(copy->bytes);
    if (wanted == 0)
        return;
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    while (copy->helper_count < wanted &&
           pthread_create(&copy->helpers[copy->helper_count], NULL, copy_rest, copy) == 0)
        copy->helper_count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void parallel_copy_await(struct parallel_copy *copy, unsigned piece) {
    while (!atomic_load(&copy->copied[piece])) {
        if (!copy_next(copy))
            sched_yield();
    }
}

void parallel_copy_finish(struct parallel_copy *copy) {
    copy_rest(copy);
    while (copy->helper_count > 0)
        pthread_join(copy->helpers[--copy->helper_count], NULL);
}

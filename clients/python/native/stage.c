#include "clients/python/native/stage.h"

#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>

#include "proto/arithmetic.h"

/* Enough work to pay for starting a thread. None is kept between calls, where a fork would find it. */
enum { BYTES_PER_HELPER = 3 << 20 };

static bool copy_next(struct stage *stage) {
    if (atomic_load(&stage->next) * stage->piece_bytes >= stage->bytes)
        return false;
    unsigned piece = atomic_fetch_add(&stage->next, 1);
    size_t offset = piece * stage->piece_bytes;
    if (offset >= stage->bytes)
        return false;
    size_t left = stage->bytes - offset;
    memcpy(stage->to + offset, stage->from + offset, least(left, stage->piece_bytes));
    atomic_store(&stage->copied[piece], true);
    return true;
}

static void *copy_rest(void *stage) {
    while (copy_next(stage)) {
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
    return wanted < STAGE_HELPERS_MAX ? wanted : STAGE_HELPERS_MAX;
}

void stage_start(struct stage *stage) {
    size_t wanted = helpers_for(stage->bytes);
    if (wanted == 0)
        return;
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    while (stage->helper_count < wanted &&
           pthread_create(&stage->helpers[stage->helper_count], NULL, copy_rest, stage) == 0)
        stage->helper_count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void stage_await(struct stage *stage, unsigned piece) {
    while (!atomic_load(&stage->copied[piece])) {
        if (!copy_next(stage))
            sched_yield();
    }
}

void stage_finish(struct stage *stage) {
    copy_rest(stage);
    while (stage->helper_count > 0)
        pthread_join(stage->helpers[--stage->helper_count], NULL);
}

#include "daemon/backend/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "proto/clock.h"

enum { LEAST_SPIN_NS = 100 * 1000 }; /* bridges the gap between the jobs of one request */

struct helper {
    struct cpu_pool *pool;
    pthread_t thread;
};

struct cpu_pool {
    /* The job. A thread reads it only while it holds an item, and so never while the leader writes it. */
    cpu_pool_item_fn *run;
    void *context;
    uint32_t items;
    atomic_uint unclaimed, unfinished;

    uint64_t spin_ns;
    atomic_bool resting, closing;
    atomic_uint sleepers;
    pthread_mutex_t lock;
    pthread_cond_t work;
    uint32_t helper_count;
    struct helper helpers[];
};

static bool run_item(struct cpu_pool *pool, uint32_t thread) {
    unsigned left = atomic_load_explicit(&pool->unclaimed, memory_order_relaxed);
    do {
        if (left == 0)
            return false;
    } while (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1));
    pool->run(pool->context, pool->items - left, thread);
    atomic_fetch_sub_explicit(&pool->unfinished, 1, memory_order_release);
    return true;
}

/* It counts itself before it looks for work, and the leader posts work before it counts the sleepers. */
static void sleep_until_work(struct cpu_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    if (atomic_load(&pool->unclaimed) == 0 && !atomic_load(&pool->closing))
        pthread_cond_wait(&pool->work, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void wake_helpers(struct cpu_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->work);
    pthread_mutex_unlock(&pool->lock);
}

static void *help(void *argument) {
    struct helper *helper = argument;
    struct cpu_pool *pool = helper->pool;
    uint32_t thread = (uint32_t)(helper - pool->helpers) + 1;
    uint64_t busy_ns = 0;
    while (!atomic_load(&pool->closing)) {
        if (run_item(pool, thread)) {
            busy_ns = clock_now_ns();
        } else if (atomic_load(&pool->resting) || clock_now_ns() - busy_ns > pool->spin_ns) {
            sleep_until_work(pool);
            busy_ns = clock_now_ns();
        } else {
            sched_yield(); /* with a helper on every core, clients must be able to take one */
        }
    }
    return NULL;
}

static int spawn_helpers(struct cpu_pool *pool, uint32_t count) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    sigset_t signals;
    sigfillset(&signals);
    pthread_attr_setsigmask_np(&attributes, &signals);
    int failure = 0;
    while (pool->helper_count < count) {
        struct helper *helper = &pool->helpers[pool->helper_count];
        helper->pool = pool;
        failure = pthread_create(&helper->thread, &attributes, help, helper);
        if (failure != 0)
            break;
        pthread_setname_np(helper->thread, "cpu");
        pool->helper_count++;
    }
    pthread_attr_destroy(&attributes);
    return failure;
}

bool cpu_pool_create(uint32_t threads, int64_t spin_us, struct cpu_pool **created, struct error *error) {
    struct cpu_pool *pool = calloc(1, sizeof *pool + (threads - 1) * sizeof(struct helper));
    if (pool == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the CPU backend's threads");
    pool->spin_ns = spin_us < 0 ? UINT64_MAX : (uint64_t)spin_us * 1000;
    if (pool->spin_ns < LEAST_SPIN_NS)
        pool->spin_ns = LEAST_SPIN_NS;
    atomic_init(&pool->resting, true);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->work, NULL);
    int failure = spawn_helpers(pool, threads - 1);
    if (failure != 0) {
        cpu_pool_destroy(pool);
        return error_set(error, STATUS_BAD_REQUEST, "cannot start %u threads: %s; lower cpu.threads", threads,
                         strerror(failure));
    }
    *created = pool;
    return true;
}

void cpu_pool_destroy(struct cpu_pool *pool) {
    if (pool == NULL)
        return;
    atomic_store(&pool->closing, true);
    wake_helpers(pool);
    for (uint32_t i = 0; i < pool->helper_count; i++)
        pthread_join(pool->helpers[i].thread, NULL);
    pthread_cond_destroy(&pool->work);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void cpu_pool_start(struct cpu_pool *pool, cpu_pool_item_fn *run, void *context, uint32_t items) {
    if (items == 1) {
        run(context, 0, 0);
        return;
    }
    pool->run = run;
    pool->context = context;
    pool->items = items;
    atomic_store_explicit(&pool->unfinished, items, memory_order_relaxed);
    atomic_store_explicit(&pool->resting, false, memory_order_relaxed);
    atomic_store(&pool->unclaimed, items);
    if (atomic_load(&pool->sleepers) > 0)
        wake_helpers(pool);
}

void cpu_pool_help(struct cpu_pool *pool) {
    run_item(pool, 0);
}

bool cpu_pool_finished(const struct cpu_pool *pool) {
    return atomic_load_explicit(&pool->unfinished, memory_order_acquire) == 0;
}

void cpu_pool_rest(struct cpu_pool *pool) {
    atomic_store(&pool->resting, true);
}

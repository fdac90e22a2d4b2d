#include "daemon/front/memory/pool.h"

#include <errno.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>

#include "daemon/front/memory/page_map.h"
#include "proto/arithmetic.h"

enum {
    SLAB_BYTES = 16 << 20,
    SLABS_IN_BUDGET = 16, /* under a small limit slabs are smaller, so that there are at least this many */
    SWEEP_MS = 500,       /* an empty slab goes at the second sweep that finds it unused */
    CROWDED_MS = 1000,
};

struct slab {
    struct backend_buffer buffer;
    struct pool *pool;
    TAILQ_ENTRY(slab) link;
    enum pool_state state;
    bool used_since_sweep;
    size_t pages, free_pages;

    struct loader_job job;
    bool registered; /* with `error`, the job's result */
    struct error error;

    uint64_t page_map[];
};

struct pool {
    struct backend *backend;
    struct loader *loader;
    struct budget *budget;
    size_t slab_bytes;
    TAILQ_HEAD(, slab) slabs; /* oldest first */
    struct pool_waiter *waiters, **waiters_end;
    uint64_t taken_bytes, mapped_bytes; /* of the slabs in the list */
    uint64_t expected_bytes, crowded_until_ms;
    uint64_t scrap_bytes; /* free at the last failure to take a chunk, but in pieces too small for it */
    uv_timer_t sweep;
    bool closing;
    size_t holders; /* the timer, and every slab still mapped */
};

static size_t pages_for(size_t bytes) {
    return divide_up(bytes, POOL_PAGE_BYTES);
}

static void drop_holder(struct pool *pool) {
    if (--pool->holders == 0)
        free(pool);
}

static void run_unmap(struct loader_job *job) {
    struct slab *slab = CONTAINER_OF(job, struct slab, job);
    struct backend *backend = slab->pool->backend;
    if (slab->registered)
        backend->ops->host_unregister(backend, &slab->buffer);
    munmap(slab->buffer.host, slab->buffer.bytes);
}

static void on_unmapped(struct loader_job *job) {
    struct slab *slab = CONTAINER_OF(job, struct slab, job);
    drop_holder(slab->pool);
    free(slab);
}

/* The budget has the bytes back at once: jobs run in order, so they are freed before any more are pinned. */
static void retire(struct slab *slab) {
    struct pool *pool = slab->pool;
    TAILQ_REMOVE(&pool->slabs, slab, link);
    pool->mapped_bytes -= slab->buffer.bytes;
    budget_give(pool->budget, BUDGET_BUFFERS, slab->buffer.bytes);
    slab->job = (struct loader_job){.run = run_unmap, .done = on_unmapped};
    loader_submit(pool->loader, &slab->job);
}

static bool can_retire(const struct slab *slab) {
    const struct pool *pool = slab->pool;
    bool stays = slab == TAILQ_FIRST(&pool->slabs) && slab->state == POOL_REGISTERED &&
                 slab->buffer.bytes == pool->slab_bytes && !pool->closing;
    return slab->free_pages == slab->pages && slab->state != POOL_REGISTERING && !stays;
}

void pool_trim(struct pool *pool) {
    for (struct slab *slab = TAILQ_FIRST(&pool->slabs), *next; slab != NULL; slab = next) {
        next = TAILQ_NEXT(slab, link);
        if (can_retire(slab))
            retire(slab);
    }
}

void pool_make_way(struct pool *pool, uint64_t bytes) {
    if (pool != NULL && bytes > budget_room_bytes(pool->budget))
        pool_trim(pool);
}

static void on_sweep(uv_timer_t *sweep) {
    struct pool *pool = sweep->data;
    bool more = false;
    for (struct slab *slab = TAILQ_FIRST(&pool->slabs), *next; slab != NULL; slab = next) {
        next = TAILQ_NEXT(slab, link);
        if (can_retire(slab) && !slab->used_since_sweep) {
            retire(slab);
            continue;
        }
        slab->used_since_sweep = false;
        more |= can_retire(slab);
    }
    if (!more)
        uv_timer_stop(sweep);
}

static void retire_when_due(struct slab *slab) {
    struct pool *pool = slab->pool;
    if (!can_retire(slab))
        return;
    if (pool->closing || slab->state == POOL_REFUSED)
        retire(slab);
    else if (!uv_is_active((uv_handle_t *)&pool->sweep))
        uv_timer_start(&pool->sweep, on_sweep, SWEEP_MS, SWEEP_MS);
}

static void run_register(struct loader_job *job) {
    struct slab *slab = CONTAINER_OF(job, struct slab, job);
    struct backend *backend = slab->pool->backend;
    if (budget_room_bytes(slab->pool->budget) < slab->pool->budget->memory_bytes / 2)
        malloc_trim(0); /* the budget had these bytes back from the heap, which may still hold them */
    /* Takes the page faults here, ahead of the loop thread. */
    (void)madvise(slab->buffer.host, slab->buffer.bytes, MADV_POPULATE_WRITE);
    slab->registered = backend->ops->host_register(backend, &slab->buffer, &slab->error);
}

static void on_registered(struct loader_job *job) {
    struct slab *slab = CONTAINER_OF(job, struct slab, job);
    struct pool *pool = slab->pool;
    slab->state = slab->registered ? POOL_REGISTERED : POOL_REFUSED;
    retire_when_due(slab);

    struct pool_waiter *waiter = pool->waiters;
    pool->waiters = NULL;
    pool->waiters_end = &pool->waiters;
    for (struct pool_waiter *next; waiter != NULL; waiter = next) {
        next = waiter->next;
        waiter->resume(waiter);
    }
}

static struct slab *map_slab(size_t bytes, struct error *error) {
    size_t pages = pages_for(bytes);
    struct slab *slab = calloc(1, sizeof *slab + page_map_words(pages) * sizeof slab->page_map[0]);
    void *host = slab == NULL ? MAP_FAILED
                              : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) {
        error_set(error, STATUS_OVERLOADED, "cannot map %zu bytes for buffers: %s; try again shortly", bytes,
                  strerror(errno));
        free(slab);
        return NULL;
    }
    (void)madvise(host, bytes, MADV_HUGEPAGE); /* fewer faults on the loop thread, where it is allowed */
    (void)madvise(host, bytes, MADV_DONTDUMP); /* clients' rows do not belong in a core file */
    slab->buffer = (struct backend_buffer){.host = host, .bytes = bytes};
    slab->pages = slab->free_pages = pages;
    return slab;
}

static struct slab *grow(struct pool *pool, size_t bytes, struct error *error) {
    pool_make_way(pool, bytes);
    if (!budget_take(pool->budget, BUDGET_BUFFERS, bytes, error))
        return NULL;
    struct slab *slab = map_slab(bytes, error);
    if (slab == NULL) {
        budget_give(pool->budget, BUDGET_BUFFERS, bytes);
        return NULL;
    }
    slab->pool = pool;
    slab->state = POOL_REGISTERING;
    slab->job = (struct loader_job){.run = run_register, .done = on_registered};
    TAILQ_INSERT_TAIL(&pool->slabs, slab, link);
    pool->mapped_bytes += bytes;
    pool->holders++;
    loader_submit(pool->loader, &slab->job);
    return slab;
}

static bool take_from(struct slab *slab, size_t pages, struct buffer_ref *chunk) {
    size_t first = 0;
    if (slab->free_pages < pages || slab->state == POOL_REFUSED ||
        !page_map_take(slab->page_map, slab->pages, pages, &first))
        return false;
    slab->free_pages -= pages;
    slab->pool->taken_bytes += pages * POOL_PAGE_BYTES;
    slab->used_since_sweep = true;
    *chunk = (struct buffer_ref){.buffer = &slab->buffer, .offset = first * POOL_PAGE_BYTES};
    return true;
}

static void note_crowding(struct pool *pool) {
    pool->crowded_until_ms = uv_now(pool->sweep.loop) + CROWDED_MS;
}

static bool is_crowded(const struct pool *pool) {
    return uv_now(pool->sweep.loop) < pool->crowded_until_ms;
}

bool pool_take(struct pool *pool, size_t bytes, struct buffer_ref *chunk, struct error *error) {
    size_t pages = pages_for(bytes);
    struct slab *slab = NULL;
    TAILQ_FOREACH(slab, &pool->slabs, link) {
        if (take_from(slab, pages, chunk))
            return true;
    }
    /* A chunk that would leave much of a slab unusable gets one of its own size. */
    slab = grow(pool, bytes > pool->slab_bytes / 4 ? pages * POOL_PAGE_BYTES : pool->slab_bytes, error);
    if (slab == NULL) {
        note_crowding(pool);
        pool->scrap_bytes = least(pool->mapped_bytes - pool->taken_bytes, pool->mapped_bytes / 8);
    }
    return slab != NULL && take_from(slab, pages, chunk);
}

static struct slab *slab_of(struct buffer_ref chunk) {
    return CONTAINER_OF(chunk.buffer, struct slab, buffer);
}

void pool_give(struct buffer_ref chunk, size_t bytes) {
    struct slab *slab = slab_of(chunk);
    page_map_give(slab->page_map, chunk.offset / POOL_PAGE_BYTES, pages_for(bytes));
    slab->free_pages += pages_for(bytes);
    slab->pool->taken_bytes -= pages_for(bytes) * POOL_PAGE_BYTES;
    retire_when_due(slab);
}

/* What is free in the slabs, and the whole slabs that the budget would allow. Counting the scraps would let
 * in one request too many, to be dropped when most of it has been read, and then the next. */
static uint64_t room_bytes(const struct pool *pool) {
    uint64_t slabs = budget_room_bytes(pool->budget) / pool->slab_bytes;
    uint64_t free_bytes = pool->mapped_bytes - pool->taken_bytes + slabs * pool->slab_bytes;
    return free_bytes - least(pool->scrap_bytes, free_bytes);
}

bool pool_has_room(const struct pool *pool, uint64_t bytes) {
    return bytes <= room_bytes(pool);
}

bool pool_is_busy(const struct pool *pool) {
    return pool->taken_bytes + (is_crowded(pool) ? pool->expected_bytes : 0) >=
           pool->budget->memory_bytes / 4;
}

/* Sizes that were merely declared neither start a crowding, nor prolong one, nor claim the last quarter. */
bool pool_admits(struct pool *pool, uint64_t bytes) {
    uint64_t limit = pool->budget->memory_bytes;
    if (!is_crowded(pool) || least(pool->expected_bytes, limit / 8 * 5) + bytes <= room_bytes(pool))
        return true;
    if (pool->taken_bytes >= limit / 4)
        note_crowding(pool);
    return false;
}

bool pool_expect(struct pool *pool, uint64_t bytes, struct error *error) {
    if (pool_admits(pool, bytes)) {
        pool->expected_bytes += bytes;
        return true;
    }
    return error_set(error, STATUS_OVERLOADED,
                     "this needs %" PRIu64 " bytes of memory, and limits.memory_bytes (%" PRIu64
                     ") is taken by requests under way; try again shortly",
                     bytes, pool->budget->memory_bytes);
}

void pool_forget(struct pool *pool, uint64_t bytes) {
    pool->expected_bytes -= bytes;
}

void pool_expect_again(struct pool *pool, uint64_t bytes) {
    pool->expected_bytes += bytes;
}

enum pool_state pool_chunk_state(struct buffer_ref chunk, struct error *error) {
    const struct slab *slab = slab_of(chunk);
    if (slab->state == POOL_REFUSED)
        *error = slab->error;
    return slab->state;
}

void pool_wait(struct pool *pool, struct pool_waiter *waiter) {
    waiter->next = NULL;
    *pool->waiters_end = waiter;
    pool->waiters_end = &waiter->next;
}

bool pool_open(uv_loop_t *loop, struct backend *backend, struct loader *loader, struct budget *budget,
               struct pool **pool, struct error *error) {
    struct pool *made = calloc(1, sizeof *made);
    if (made == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory for the buffer pool");
    *made = (struct pool){.backend = backend, .loader = loader, .budget = budget, .holders = 1};
    uint64_t share_bytes = budget->memory_bytes / SLABS_IN_BUDGET;
    made->slab_bytes = share_bytes < SLAB_BYTES ? pages_for(share_bytes) * POOL_PAGE_BYTES : SLAB_BYTES;
    made->waiters_end = &made->waiters;
    TAILQ_INIT(&made->slabs);
    if (grow(made, made->slab_bytes, error) == NULL) {
        free(made);
        return false;
    }
    uv_timer_init(loop, &made->sweep);
    made->sweep.data = made;
    *pool = made;
    return true;
}

static void on_closed(uv_handle_t *sweep) {
    drop_holder(sweep->data);
}

void pool_close(struct pool *pool) {
    pool->closing = true;
    pool_trim(pool);
    uv_close((uv_handle_t *)&pool->sweep, on_closed);
}

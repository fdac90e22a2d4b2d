#include "daemon/front/memory/pool.h"

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    SLAB_BYTES = 16 << 20,
    SLABS_IN_BUDGET = 16, /* under a small limit slabs are smaller, so that there are at least this many */
    SWEEP_MS = 500,       /* an empty slab goes at the second sweep that finds it unused */
};

struct slab {
    struct backend_buffer buffer;
    struct pool *pool;
    struct list_node in_pool;
    enum grant state; /* of its registration */
    bool used_since_sweep, memory_is_short;
    size_t pages, free_pages;

    struct loader_job job;
    bool registered; /* with `error`, the job's result */
    struct error error;

    uint64_t page_map[]; /* a bit for each page in use */
};

struct pool {
    struct backend *backend;
    struct loader *loader;
    struct budget *budget;
    size_t slab_bytes;
    struct list slabs; /* oldest first */
    struct loop_task *waiters, **waiters_end;
    uv_timer_t sweep;
    bool closing;
    size_t references; /* the timer, and every slab still mapped */
};

static size_t pages_for(size_t bytes) {
    return divide_up(bytes, POOL_PAGE_BYTES);
}

/* The first page in [from, end) that is `used`, or is not; `end` if there is none. */
static size_t find_page(const struct slab *slab, size_t from, size_t end, bool used) {
    while (from < end) {
        uint64_t matches = (used ? slab->page_map[from / 64] : ~slab->page_map[from / 64]) >> (from % 64);
        if (matches != 0)
            return least(from + (size_t)__builtin_ctzll(matches), end);
        from += 64 - from % 64;
    }
    return end;
}

static void flip_pages(struct slab *slab, size_t first, size_t count) {
    while (count > 0) {
        size_t shift = first % 64, bits = least(count, 64 - shift);
        slab->page_map[first / 64] ^= (bits == 64 ? UINT64_MAX : (UINT64_C(1) << bits) - 1) << shift;
        first += bits;
        count -= bits;
    }
}

static void release_pool(struct pool *pool) {
    if (--pool->references == 0)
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
    release_pool(slab->pool);
    free(slab);
}

/* The budget has the bytes back at once: jobs run in order, so they are freed before any more are pinned. */
static void retire(struct slab *slab) {
    struct pool *pool = slab->pool;
    list_remove(&pool->slabs, &slab->in_pool);
    pool->budget->used_bytes -= slab->buffer.bytes;
    slab->job = (struct loader_job){.run = run_unmap, .done = on_unmapped, .bytes = slab->buffer.bytes};
    loader_submit(pool->loader, &slab->job);
}

static bool can_retire(const struct slab *slab) {
    const struct pool *pool = slab->pool;
    bool stays = &slab->in_pool == pool->slabs.first && slab->state == GRANT_GIVEN &&
                 slab->buffer.bytes == pool->slab_bytes && !pool->closing;
    return slab->free_pages == slab->pages && slab->state != GRANT_LATER && !stays;
}

/* Retires the empty slabs; a `sweep` spares those used since the last. False if no empty one is left. */
static bool trim(struct pool *pool, bool sweep) {
    bool spared = false;
    for (struct list_node *node = pool->slabs.first, *next; node != NULL; node = next) {
        struct slab *slab = CONTAINER_OF(node, struct slab, in_pool);
        next = node->next;
        if (can_retire(slab) && !(sweep && slab->used_since_sweep))
            retire(slab);
        else
            spared |= can_retire(slab);
        slab->used_since_sweep &= !sweep;
    }
    return spared;
}

bool pool_make_room(struct pool *pool, const struct budget *budget, uint64_t bytes) {
    if (pool != NULL && !budget_has_room(budget, bytes))
        trim(pool, false);
    return budget_has_room(budget, bytes);
}

static void on_sweep(uv_timer_t *sweep) {
    if (!trim(sweep->data, true))
        uv_timer_stop(sweep);
}

static void retire_when_due(struct slab *slab) {
    struct pool *pool = slab->pool;
    if (!can_retire(slab))
        return;
    if (pool->closing || slab->state == GRANT_REFUSED)
        retire(slab);
    else if (!uv_is_active((uv_handle_t *)&pool->sweep))
        uv_timer_start(&pool->sweep, on_sweep, SWEEP_MS, SWEEP_MS);
}

static void run_register(struct loader_job *job) {
    struct slab *slab = CONTAINER_OF(job, struct slab, job);
    struct backend *backend = slab->pool->backend;
    if (slab->memory_is_short)
        malloc_trim(0); /* the budget had these bytes back from the heap, which may still hold them */
    /* Takes the page faults here, ahead of the loop thread. */
    (void)madvise(slab->buffer.host, slab->buffer.bytes, MADV_POPULATE_WRITE);
    slab->registered = backend->ops->host_register(backend, &slab->buffer, &slab->error);
}

static void on_registered(struct loader_job *job) {
    struct slab *slab = CONTAINER_OF(job, struct slab, job);
    struct pool *pool = slab->pool;
    slab->state = slab->registered ? GRANT_GIVEN : GRANT_REFUSED;
    retire_when_due(slab);

    struct loop_task *waiter = pool->waiters;
    pool->waiters = NULL;
    pool->waiters_end = &pool->waiters;
    for (struct loop_task *next; waiter != NULL; waiter = next) {
        next = waiter->next;
        waiter->run(waiter);
    }
}

static struct slab *map_slab(size_t bytes, struct error *error) {
    size_t pages = pages_for(bytes);
    struct slab *slab = calloc(1, sizeof *slab + divide_up(pages, 64) * sizeof slab->page_map[0]);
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

static enum grant grow(struct pool *pool, size_t bytes, struct slab **grown, struct error *error) {
    if (!pool_make_room(pool, pool->budget, bytes))
        return GRANT_LATER;
    struct slab *slab = *grown = map_slab(bytes, error);
    if (slab == NULL)
        return GRANT_REFUSED;
    pool->budget->used_bytes += bytes;
    slab->pool = pool;
    slab->state = GRANT_LATER;
    slab->memory_is_short = !budget_has_room(pool->budget, pool->budget->limit_bytes / 2);
    slab->job = (struct loader_job){.run = run_register, .done = on_registered, .bytes = bytes};
    list_append(&pool->slabs, &slab->in_pool);
    pool->references++;
    loader_submit(pool->loader, &slab->job);
    return GRANT_GIVEN;
}

/* The lowest free run, so that light traffic keeps to the same few pages. */
static bool take_from(struct slab *slab, size_t pages, struct buffer_ref *chunk) {
    if (slab->free_pages < pages || slab->state == GRANT_REFUSED)
        return false;
    for (size_t first = find_page(slab, 0, slab->pages, false); first + pages <= slab->pages;) {
        size_t end = find_page(slab, first, first + pages, true);
        if (end == first + pages) {
            flip_pages(slab, first, pages);
            slab->free_pages -= pages;
            slab->used_since_sweep = true;
            *chunk = (struct buffer_ref){.buffer = &slab->buffer, .offset = first * POOL_PAGE_BYTES};
            return true;
        }
        first = find_page(slab, end, slab->pages, false);
    }
    return false;
}

enum grant pool_take(struct pool *pool, size_t bytes, struct buffer_ref *chunk, struct error *error) {
    size_t pages = pages_for(bytes);
    for (struct list_node *node = pool->slabs.first; node != NULL; node = node->next) {
        if (take_from(CONTAINER_OF(node, struct slab, in_pool), pages, chunk))
            return GRANT_GIVEN;
    }
    struct slab *slab = NULL;
    /* A chunk that would leave much of a slab unusable gets one of its own size. */
    enum grant grant =
        grow(pool, bytes > pool->slab_bytes / 4 ? pages * POOL_PAGE_BYTES : pool->slab_bytes, &slab, error);
    if (grant == GRANT_GIVEN)
        take_from(slab, pages, chunk);
    return grant;
}

static struct slab *slab_of(struct buffer_ref chunk) {
    return CONTAINER_OF(chunk.buffer, struct slab, buffer);
}

void pool_give(struct buffer_ref chunk, size_t bytes) {
    struct slab *slab = slab_of(chunk);
    flip_pages(slab, chunk.offset / POOL_PAGE_BYTES, pages_for(bytes));
    slab->free_pages += pages_for(bytes);
    retire_when_due(slab);
}

enum grant pool_chunk_state(struct buffer_ref chunk, struct error *error) {
    const struct slab *slab = slab_of(chunk);
    if (slab->state == GRANT_REFUSED)
        *error = slab->error;
    return slab->state;
}

void pool_wait(struct pool *pool, struct loop_task *waiter) {
    waiter->next = NULL;
    *pool->waiters_end = waiter;
    pool->waiters_end = &waiter->next;
}

bool pool_open(uv_loop_t *loop, struct backend *backend, struct loader *loader, struct budget *budget,
               struct pool **pool, struct error *error) {
    struct pool *made = calloc(1, sizeof *made);
    if (made == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory for the buffer pool");
    *made = (struct pool){.backend = backend, .loader = loader, .budget = budget, .references = 1};
    uint64_t share_bytes = budget->limit_bytes / SLABS_IN_BUDGET;
    made->slab_bytes = share_bytes < SLAB_BYTES ? pages_for(share_bytes) * POOL_PAGE_BYTES : SLAB_BYTES;
    made->waiters_end = &made->waiters;
    struct slab *first = NULL;
    if (grow(made, made->slab_bytes, &first, error) != GRANT_GIVEN) {
        free(made);
        return budget_host_exhausted(error);
    }
    uv_timer_init(loop, &made->sweep);
    made->sweep.data = made;
    *pool = made;
    return true;
}

static void on_closed(uv_handle_t *sweep) {
    release_pool(sweep->data);
}

void pool_close(struct pool *pool) {
    pool->closing = true;
    trim(pool, false);
    uv_close((uv_handle_t *)&pool->sweep, on_closed);
}

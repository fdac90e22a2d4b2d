/* The pinned pool: host memory that the device can read and write, for payloads and their results.
 *
 * It grows and shrinks in slabs, which are charged to the budget. The CPU may use a new slab at once, while
 * the loader thread registers it with the device, so nothing here waits. Chunks are not cleared: whoever
 * takes one must show a client only bytes written since. Loop thread only. */
#ifndef DAEMON_FRONT_MEMORY_POOL_H
#define DAEMON_FRONT_MEMORY_POOL_H

#include <uv.h>

#include "daemon/front/memory/budget.h"
#include "daemon/loader/loader.h"

enum { POOL_PAGE_BYTES = 4096 };

struct pool;

/* Starts registering the first slab, which stays until the pool closes. */
MUST_CHECK bool pool_open(uv_loop_t *loop, struct backend *backend, struct loader *loader,
                          struct budget *budget, struct pool **pool, struct error *error);
/* Once every chunk is back, and before the loader stops: its remaining jobs finish the closing. */
void pool_close(struct pool *pool);

/* Whole pages. Fails as budget_take does. */
MUST_CHECK bool pool_take(struct pool *pool, size_t bytes, struct buffer_ref *chunk, struct error *error);
void pool_give(struct buffer_ref chunk, size_t bytes);

/* Returns the empty slabs to the budget now. Otherwise they go after a second without use. */
void pool_trim(struct pool *pool);
/* The same, but only if the budget lacks `bytes`. `pool` may be NULL. */
void pool_make_way(struct pool *pool, uint64_t bytes);

/* Notes that a request whose rows are still to come will want `bytes`, which reserves nothing. Left alone, an
 * overload would fill the memory with first halves of requests, and drop them all. So once a pool_take has
 * failed, and until the pressure eases, this fails with STATUS_OVERLOADED unless all that are expected fit.
 */
MUST_CHECK bool pool_expect(struct pool *pool, uint64_t bytes, struct error *error);
/* The same verdict, without expecting anything. */
bool pool_admits(struct pool *pool, uint64_t bytes);
/* So many of the expected bytes have been taken, or never will be. */
void pool_forget(struct pool *pool, uint64_t bytes);
/* Bytes that were taken ahead of their rows have been given back. */
void pool_expect_again(struct pool *pool, uint64_t bytes);

bool pool_has_room(const struct pool *pool, uint64_t bytes);
/* Whether requests under way hold a good part of the memory. What they only expect counts once the pool has
 * run out. */
bool pool_is_busy(const struct pool *pool);

enum pool_state { POOL_REGISTERED, POOL_REGISTERING, POOL_REFUSED };

/* Whether the device can use this chunk yet. With POOL_REFUSED, `error` says why it never will. */
enum pool_state pool_chunk_state(struct buffer_ref chunk, struct error *error);

struct pool_waiter {
    void (*resume)(struct pool_waiter *);
    struct pool_waiter *next; /* the pool's own */
};

/* After POOL_REGISTERING: calls `resume` once, when the next registration ends. It cannot be cancelled. */
void pool_wait(struct pool *pool, struct pool_waiter *waiter);

#endif

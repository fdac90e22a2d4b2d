/* The pinned pool: host memory that the device can read and write, for payloads and their results.
 *
 * It grows and shrinks in slabs, which are charged to the budget. The CPU may use a new slab at once, while
 * the loader thread registers it with the device, so nothing here waits. Chunks are not cleared: whoever
 * takes one must show a client only bytes written since. Loop thread only. */
#ifndef DAEMON_FRONT_MEMORY_POOL_H
#define DAEMON_FRONT_MEMORY_POOL_H

#include <uv.h>

#include "daemon/front/loop_queue.h"
#include "daemon/front/memory/budget.h"
#include "daemon/loader/loader.h"

enum { POOL_PAGE_BYTES = 4096 };

struct pool;

/* Starts registering the first slab, which stays until the pool closes. */
MUST_CHECK bool pool_open(uv_loop_t *loop, struct backend *backend, struct loader *loader,
                          struct budget *budget, struct pool **pool, struct error *error);
/* Once every chunk is back, and before the loader stops: its remaining jobs finish the closing. */
void pool_close(struct pool *pool);

/* Whole pages. GRANT_LATER if the budget has no room, and GRANT_REFUSED if the host has none. */
MUST_CHECK enum grant pool_take(struct pool *pool, size_t bytes, struct buffer_ref *chunk,
                                struct error *error);
void pool_give(struct buffer_ref chunk, size_t bytes);

/* Whether the budget has room for `bytes`, if need be after taking back the empty slabs, which otherwise go
 * after a second without use. `pool` may be NULL. */
MUST_CHECK bool pool_make_room(struct pool *pool, const struct budget *budget, uint64_t bytes);

/* Whether the device can use this chunk: now, once its slab is registered, or never. */
enum grant pool_chunk_state(struct buffer_ref chunk, struct error *error);
/* After GRANT_LATER: runs the task when the next registration ends. It cannot be cancelled. */
void pool_wait(struct pool *pool, struct loop_task *waiter);

#endif

/* Threads that share the items of one job at a time. One thread leads: it starts jobs and takes items too. */
#ifndef DAEMON_BACKEND_CPU_POOL_H
#define DAEMON_BACKEND_CPU_POOL_H

#include <stdint.h>

#include "proto/status.h"

struct cpu_pool;

/* `thread` is 0 for the leader, and counts the helpers from 1. */
typedef void cpu_pool_item_fn(void *context, uint32_t item, uint32_t thread);

/* `threads` counts the leader. After a job the helpers stay awake for `spin_us`, or if that is -1 for good.
 */
MUST_CHECK bool cpu_pool_create(uint32_t threads, int64_t spin_us, struct cpu_pool **pool,
                                struct error *error);
void cpu_pool_destroy(struct cpu_pool *pool);

/* The last job must be finished. A job of one item is done here and now, and wakes nobody. */
void cpu_pool_start(struct cpu_pool *pool, cpu_pool_item_fn *run, void *context, uint32_t items);
/* Does one item, if any is left. */
void cpu_pool_help(struct cpu_pool *pool);
/* Once true, all that the items wrote is visible. */
bool cpu_pool_finished(const struct cpu_pool *pool);
/* Sends the helpers to sleep until the next job. */
void cpu_pool_rest(struct cpu_pool *pool);

#endif

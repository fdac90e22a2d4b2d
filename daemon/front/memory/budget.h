/* Counts the host memory held for clients against limits.memory_bytes. It allocates nothing itself: callers
 * take before they allocate and give after they free. Any thread; lock-free. */
#ifndef DAEMON_FRONT_MEMORY_BUDGET_H
#define DAEMON_FRONT_MEMORY_BUDGET_H

#include <stdatomic.h>
#include <stdint.h>

#include "proto/status.h"

enum budget_account {
    BUDGET_BUFFERS, /* payloads, results, lines and parsed JSON */
    BUDGET_REGIONS, /* regions and rings, which count against limits.region_bytes as well */
    /* Allowances outside both limits, which keep the daemon answering when those are reached. */
    BUDGET_RESERVE,  /* for health and administrators */
    BUDGET_REFUSALS, /* for saying `overloaded` to pipelined requests */
};

struct budget {
    uint64_t memory_bytes, region_bytes; /* the limits */
    _Atomic uint64_t used_bytes;         /* buffers and regions */
    _Atomic uint64_t region_used_bytes, reserve_used_bytes, refusals_used_bytes;
};

void budget_init(struct budget *budget, uint64_t memory_bytes, uint64_t region_bytes);

/* Never waits. Fails with STATUS_TOO_LARGE if `bytes` could never fit, else with STATUS_OVERLOADED. */
MUST_CHECK bool budget_take(struct budget *budget, enum budget_account account, uint64_t bytes,
                            struct error *error);
/* Counts a few bytes that can no longer be refused, such as an error message, whatever the limit. */
void budget_overdraw(struct budget *budget, enum budget_account account, uint64_t bytes);
void budget_give(struct budget *budget, enum budget_account account, uint64_t bytes);

/* What BUDGET_BUFFERS could take now. It leaves a margin of the limit for what nobody can count: blocks that
 * malloc keeps, workers' stacks and connections' own buffers. */
uint64_t budget_room_bytes(const struct budget *budget);

/* Fails with STATUS_TOO_LARGE if one request's `bytes` would not fit limits.memory_bytes even in an idle
 * daemon, whose partly used slabs need a second margin. Takes nothing. */
MUST_CHECK bool budget_could_hold(const struct budget *budget, uint64_t bytes, struct error *error);

/* For when malloc fails within the budget. Sets STATUS_OVERLOADED and returns false. */
bool budget_host_exhausted(struct error *error);

#endif

/* Counts the host memory that is really held for clients, unused parts of the pool included, against
 * limits.memory_bytes. It allocates nothing itself. Loop thread only. */
#ifndef DAEMON_FRONT_MEMORY_BUDGET_H
#define DAEMON_FRONT_MEMORY_BUDGET_H

#include "proto/arithmetic.h"
#include "proto/status.h"

struct budget {
    uint64_t limit_bytes, used_bytes;
};

/* The answer to a request for memory. */
enum grant {
    GRANT_GIVEN,
    GRANT_LATER,   /* others hold it now */
    GRANT_REFUSED, /* waiting would not help; the error says why */
};

/* Left for what nobody can count: blocks that malloc keeps, threads' stacks and connections' own state. */
static inline uint64_t budget_margin_bytes(const struct budget *budget) {
    return least(budget->limit_bytes / 8, 64 << 20);
}

static inline bool budget_has_room(const struct budget *budget, uint64_t bytes) {
    return budget->used_bytes + bytes <= budget->limit_bytes - budget_margin_bytes(budget);
}

/* For when malloc fails within the budget. Sets STATUS_OVERLOADED and returns false. Any thread. */
static inline bool budget_host_exhausted(struct error *error) {
    return error_set(error, STATUS_OVERLOADED, "the host is out of memory; try again shortly");
}

#endif

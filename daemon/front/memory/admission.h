/* Decides who gets memory, and who waits for it. A request gets room for its body and its result together,
 * so half-received requests cannot fill the memory between them. Of those that wait, the user who holds least
 * goes first, and each user's go in order. Loop thread only. */
#ifndef DAEMON_FRONT_MEMORY_ADMISSION_H
#define DAEMON_FRONT_MEMORY_ADMISSION_H

#include "daemon/front/memory/quota.h"
#include "daemon/front/memory/tensor.h"

struct admission {
    struct budget budget;
    struct quota quota;
    struct pool *pool; /* NULL until the backend has opened */
    size_t waiting_count;
    uv_timer_t timer;
};

/* One request's memory. It starts zeroed but for the first group. */
struct reservation {
    struct admission *admission;
    struct user *user;
    /* Ends a wait, with NULL if the memory is now held. */
    void (*decided)(struct reservation *, const struct error *);

    struct tensor body, results[2]; /* the owner describes them */
    uint64_t heap_bytes;            /* held, for whatever the owner allocates itself */
    uint64_t held_bytes;            /* in all */

    uint64_t wanted_heap_bytes, waiting_with_bytes, deadline_ms;
    struct list_node in_user;
};

/* The caller then sets the quota's other limits. */
void admission_open(struct admission *admission, uv_loop_t *loop, uint64_t limit_bytes);
void admission_close(struct admission *admission);

/* The most that one request may have. Any thread, as is the next, which fails with STATUS_TOO_LARGE. */
uint64_t admission_most_bytes(const struct admission *admission);
MUST_CHECK bool admission_could_hold(const struct admission *admission, uint64_t bytes, struct error *error);

/* Counts a change in memory that no reservation holds, whatever the limits. */
void admission_charge(struct admission *admission, struct user *user, int64_t bytes);
/* Whether `bytes` could be charged now, ahead of nobody. */
bool admission_has_room(const struct admission *admission, const struct user *user, uint64_t bytes);
/* Ends every wait with `error` or, if that is NULL, those whose deadline has passed. */
void admission_refuse_waiting(struct admission *admission, const struct error *error);

/* Asks for the tensors as described, and for `heap_bytes` in place of those held. After GRANT_LATER `decided`
 * follows within `wait_ms`, unless the wait is cancelled. A short request that is `alone` on its connection
 * goes ahead of all that wait. */
MUST_CHECK enum grant reservation_acquire(struct reservation *reservation, uint64_t heap_bytes, bool alone,
                                          uint64_t wait_ms, struct error *error);
void reservation_cancel(struct reservation *reservation);
/* Counts the tensors that still have their chunks, and `heap_bytes`, whatever the limits. */
void reservation_settle(struct reservation *reservation, uint64_t heap_bytes);

#endif

/* How other threads reach the engine: a lock-free list of requests, and a signal that ends its sleep.
 * Any thread may post and signal; the rest is for the engine thread. */
#ifndef DAEMON_CORE_INBOX_H
#define DAEMON_CORE_INBOX_H

#include "daemon/core/request.h"

struct inbox {
    _Atomic(struct request *) newest;
    atomic_bool signalled, asleep;
    int fd;
};

MUST_CHECK bool inbox_open(struct inbox *inbox, struct error *error);
void inbox_close(struct inbox *inbox);

/* Each makes a system call only if the engine sleeps. */
void inbox_post(struct inbox *inbox, struct request *request);
void inbox_signal(struct inbox *inbox);

/* Everything posted so far, oldest first, linked by `next`. */
struct request *inbox_take(struct inbox *inbox);
/* True once for any number of signals; what was stored before them is then visible. */
bool inbox_was_signalled(struct inbox *inbox);

/* Sleeps until a post, a signal, `other_fd` (or -1) being readable, or the end of `timeout_ns`. */
void inbox_wait(struct inbox *inbox, int other_fd, uint64_t timeout_ns);

#endif

/* Bytes that a connection has read and not yet used. It holds no memory while empty, and what it holds beyond
 * one page is charged to the budget. The connection owns it; it starts as `{.budget = budget}`. Loop thread.
 */
#ifndef DAEMON_FRONT_SOCKET_INBOX_H
#define DAEMON_FRONT_SOCKET_INBOX_H

#include <sys/uio.h>

#include "daemon/front/memory/budget.h"

struct inbox {
    struct budget *budget;
    char *data;
    size_t start, end, capacity;
    size_t searched; /* bytes from `start` that hold no newline */
};

static inline size_t inbox_bytes(const struct inbox *inbox) {
    return inbox->end - inbox->start;
}

static inline const char *inbox_front(const struct inbox *inbox) {
    return inbox->data + inbox->start;
}

/* Room for the next read, after which the caller advances `end`. Fails only if it is full and cannot grow. */
MUST_CHECK bool inbox_room(struct inbox *inbox, struct iovec *room, struct error *error);

/* The length of the first line, without its newline; false if that has not come yet. */
bool inbox_find_line(struct inbox *inbox, size_t *bytes);

void inbox_consume(struct inbox *inbox, size_t bytes);

/* Gives back the memory that its contents do not need. */
void inbox_settle(struct inbox *inbox);

#endif

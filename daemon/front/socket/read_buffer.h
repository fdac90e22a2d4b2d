/* Bytes that a connection has read and not yet used. It holds no memory while empty, and what it holds beyond
 * one page is charged to the budget. The connection owns it; it starts as `{.budget = budget}`. Loop thread.
 */
#ifndef DAEMON_FRONT_SOCKET_READ_BUFFER_H
#define DAEMON_FRONT_SOCKET_READ_BUFFER_H

#include <sys/uio.h>

#include "daemon/front/memory/budget.h"

struct read_buffer {
    struct budget *budget;
    char *data;
    size_t start, end, capacity;
    size_t searched; /* bytes from `start` that hold no newline */
};

static inline size_t read_buffer_bytes(const struct read_buffer *buffer) {
    return buffer->end - buffer->start;
}

static inline const char *read_buffer_front(const struct read_buffer *buffer) {
    return buffer->data + buffer->start;
}

/* Room for the next read, after which the caller advances `end`. Fails only if it is full and cannot grow. */
MUST_CHECK bool read_buffer_room(struct read_buffer *buffer, struct iovec *room, struct error *error);

/* The length of the first line, without its newline; false if that has not come yet. */
bool read_buffer_find_line(struct read_buffer *buffer, size_t *bytes);

void read_buffer_consume(struct read_buffer *buffer, size_t bytes);

/* Gives back the memory that its contents do not need. */
void read_buffer_settle(struct read_buffer *buffer);

#endif

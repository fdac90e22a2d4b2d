/* Bytes that a connection has read and not yet used. It holds no memory while empty. It starts zeroed but for
 * the first two fields. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_READ_BUFFER_H
#define DAEMON_FRONT_SOCKET_READ_BUFFER_H

#include <stdlib.h>
#include <string.h>

#include "daemon/front/memory/admission.h"

enum {
    READ_FREE_BYTES = 4 << 10,  /* every connection may have this much, however short memory is */
    READ_USUAL_BYTES = 64 << 10 /* a header and a few rows, or many small frames, in one read */
};

struct read_buffer {
    struct admission *admission;
    struct user *user;
    char *data;
    size_t start, end, capacity;
    size_t searched; /* bytes from `start` that hold no newline */
    bool charged;    /* for READ_USUAL_BYTES; a line that needs more is covered by its exchange */
};

static inline size_t read_buffer_bytes(const struct read_buffer *buffer) {
    return buffer->end - buffer->start;
}

static inline const char *read_buffer_front(const struct read_buffer *buffer) {
    return buffer->data + buffer->start;
}

static inline void read_buffer_consume(struct read_buffer *buffer, size_t bytes) {
    buffer->start += bytes;
    buffer->searched = 0;
}

/* The length of the first line, without its newline; false if that has not come yet. */
static inline bool read_buffer_find_line(struct read_buffer *buffer, size_t *bytes) {
    const char *newline = memchr(read_buffer_front(buffer) + buffer->searched, '\n',
                                 read_buffer_bytes(buffer) - buffer->searched);
    buffer->searched = *bytes =
        newline != NULL ? (size_t)(newline - read_buffer_front(buffer)) : read_buffer_bytes(buffer);
    return newline != NULL;
}

/* Moves the contents to the front, and gives it this capacity. False if the host has no memory. */
static inline bool read_buffer_resize(struct read_buffer *buffer, size_t capacity) {
    if (buffer->start > 0)
        memmove(buffer->data, read_buffer_front(buffer), read_buffer_bytes(buffer));
    buffer->end -= buffer->start;
    buffer->start = 0;
    char *data = capacity == buffer->capacity ? buffer->data
                 : capacity > 0               ? realloc(buffer->data, capacity)
                                              : NULL;
    if (data == NULL && capacity > 0)
        return false;
    if (capacity == 0)
        free(buffer->data);
    bool charged = capacity == READ_USUAL_BYTES;
    if (charged != buffer->charged)
        admission_charge(buffer->admission, buffer->user, charged ? READ_USUAL_BYTES : -READ_USUAL_BYTES);
    buffer->data = data;
    buffer->capacity = capacity;
    buffer->charged = charged;
    return true;
}

#endif

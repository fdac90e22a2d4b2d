#include "daemon/front/socket/read_buffer.h"

#include <stdlib.h>
#include <string.h>

enum {
    FREE_BYTES = 4 << 10,  /* every connection may have this much, however full the budget */
    USUAL_BYTES = 64 << 10 /* a header and a few rows, or many small frames, in one read */
};

static size_t charge_for(size_t capacity) {
    return capacity > FREE_BYTES ? capacity : 0;
}

static void move_to_front(struct read_buffer *buffer) {
    if (buffer->data == NULL || buffer->start == 0)
        return;
    memmove(buffer->data, read_buffer_front(buffer), read_buffer_bytes(buffer));
    buffer->end -= buffer->start;
    buffer->start = 0;
}

static bool resize(struct read_buffer *buffer, size_t capacity, struct error *error) {
    size_t before = charge_for(buffer->capacity), after = charge_for(capacity);
    if (after > before && !budget_take(buffer->budget, BUDGET_BUFFERS, after - before, error))
        return false;
    char *data = realloc(buffer->data, capacity);
    size_t held = after > before ? after : before;
    size_t kept = data != NULL ? after : before;
    if (held > kept)
        budget_give(buffer->budget, BUDGET_BUFFERS, held - kept);
    if (data == NULL)
        return budget_host_exhausted(error);
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

bool read_buffer_room(struct read_buffer *buffer, struct iovec *room, struct error *error) {
    move_to_front(buffer);
    bool grown = false;
    if (buffer->capacity < USUAL_BYTES)
        grown = resize(buffer, USUAL_BYTES, error) ||
                (buffer->capacity == 0 && resize(buffer, FREE_BYTES, error));
    else if (buffer->end == buffer->capacity)
        grown = resize(buffer, buffer->capacity + buffer->capacity / 2, error);
    if (!grown && buffer->end == buffer->capacity)
        return false;
    *room = (struct iovec){.iov_base = buffer->data + buffer->end, .iov_len = buffer->capacity - buffer->end};
    return true;
}

bool read_buffer_find_line(struct read_buffer *buffer, size_t *bytes) {
    size_t unsearched = read_buffer_bytes(buffer) - buffer->searched;
    const char *newline =
        unsearched == 0 ? NULL : memchr(read_buffer_front(buffer) + buffer->searched, '\n', unsearched);
    buffer->searched = *bytes =
        newline != NULL ? (size_t)(newline - read_buffer_front(buffer)) : read_buffer_bytes(buffer);
    return newline != NULL;
}

void read_buffer_consume(struct read_buffer *buffer, size_t bytes) {
    buffer->start += bytes;
    buffer->searched = 0;
}

void read_buffer_settle(struct read_buffer *buffer) {
    size_t bytes = read_buffer_bytes(buffer);
    if (bytes == 0 && buffer->data != NULL) {
        budget_give(buffer->budget, BUDGET_BUFFERS, charge_for(buffer->capacity));
        free(buffer->data);
        *buffer = (struct read_buffer){.budget = buffer->budget};
    } else if (buffer->capacity > FREE_BYTES && bytes < buffer->capacity / 4) {
        struct error ignored; /* it merely stays large */
        move_to_front(buffer);
        resize(buffer, 2 * bytes > FREE_BYTES ? 2 * bytes : FREE_BYTES, &ignored);
    }
}

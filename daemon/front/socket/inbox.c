#include "daemon/front/socket/inbox.h"

#include <stdlib.h>
#include <string.h>

enum {
    FREE_BYTES = 4 << 10,  /* every connection may have this much, however full the budget */
    USUAL_BYTES = 64 << 10 /* a header and a few rows, or many small frames, in one read */
};

static size_t charge_for(size_t capacity) {
    return capacity > FREE_BYTES ? capacity : 0;
}

static void move_to_front(struct inbox *inbox) {
    if (inbox->data == NULL || inbox->start == 0)
        return;
    memmove(inbox->data, inbox_front(inbox), inbox_bytes(inbox));
    inbox->end -= inbox->start;
    inbox->start = 0;
}

static bool resize(struct inbox *inbox, size_t capacity, struct error *error) {
    size_t before = charge_for(inbox->capacity), after = charge_for(capacity);
    if (after > before && !budget_take(inbox->budget, BUDGET_BUFFERS, after - before, error))
        return false;
    char *data = realloc(inbox->data, capacity);
    size_t held = after > before ? after : before;
    size_t kept = data != NULL ? after : before;
    if (held > kept)
        budget_give(inbox->budget, BUDGET_BUFFERS, held - kept);
    if (data == NULL)
        return budget_host_exhausted(error);
    inbox->data = data;
    inbox->capacity = capacity;
    return true;
}

bool inbox_room(struct inbox *inbox, struct iovec *room, struct error *error) {
    move_to_front(inbox);
    bool grown = false;
    if (inbox->capacity < USUAL_BYTES)
        grown =
            resize(inbox, USUAL_BYTES, error) || (inbox->capacity == 0 && resize(inbox, FREE_BYTES, error));
    else if (inbox->end == inbox->capacity)
        grown = resize(inbox, inbox->capacity + inbox->capacity / 2, error);
    if (!grown && inbox->end == inbox->capacity)
        return false;
    *room = (struct iovec){.iov_base = inbox->data + inbox->end, .iov_len = inbox->capacity - inbox->end};
    return true;
}

bool inbox_find_line(struct inbox *inbox, size_t *bytes) {
    size_t unsearched = inbox_bytes(inbox) - inbox->searched;
    const char *newline =
        unsearched == 0 ? NULL : memchr(inbox_front(inbox) + inbox->searched, '\n', unsearched);
    inbox->searched = *bytes = newline != NULL ? (size_t)(newline - inbox_front(inbox)) : inbox_bytes(inbox);
    return newline != NULL;
}

void inbox_consume(struct inbox *inbox, size_t bytes) {
    inbox->start += bytes;
    inbox->searched = 0;
}

void inbox_settle(struct inbox *inbox) {
    size_t bytes = inbox_bytes(inbox);
    if (bytes == 0 && inbox->data != NULL) {
        budget_give(inbox->budget, BUDGET_BUFFERS, charge_for(inbox->capacity));
        free(inbox->data);
        *inbox = (struct inbox){.budget = inbox->budget};
    } else if (inbox->capacity > FREE_BYTES && bytes < inbox->capacity / 4) {
        struct error ignored; /* it merely stays large */
        move_to_front(inbox);
        resize(inbox, 2 * bytes > FREE_BYTES ? 2 * bytes : FREE_BYTES, &ignored);
    }
}

#include "proto/ring.h"

#include <assert.h>
#include <errno.h>
#include <sys/socket.h>

static_assert(sizeof(struct ring_header) == 512, "the layout is fixed");
static_assert(sizeof(struct ring_entry) == 64, "an entry is one cache line");
static_assert(sizeof(struct ring_completion) == 32, "a completion never straddles cache lines");
static_assert(sizeof(struct ring_target) == 256, "the layout is fixed");

enum { WAKEUPS_READ_AT_ONCE = 1024 }; /* more one-byte messages than a socket's buffer holds */

size_t ring_bytes(uint32_t entries) {
    size_t slot_bytes = sizeof(struct ring_entry) + sizeof(struct ring_target) + RING_TEXT_BYTES +
                        sizeof(struct ring_completion);
    return sizeof(struct ring_header) + entries * slot_bytes;
}

struct ring_view ring_view_of(void *memory, uint32_t entries) {
    struct ring_view view = {.header = memory, .mask = entries - 1};
    view.entries = (void *)(view.header + 1);
    view.targets = (void *)(view.entries + entries);
    view.texts = (void *)(view.targets + entries);
    view.completions = (void *)(view.texts + entries);
    return view;
}

void ring_wake(_Atomic uint32_t *asleep, int wake_fd) {
    /* The plain load keeps the flag's cache line shared while both sides are awake. */
    if (atomic_load_explicit(asleep, memory_order_relaxed) == 0 || atomic_exchange(asleep, 0) == 0)
        return;
    /* A full socket already holds a wakeup, and a closed one is noticed by its reader. */
    (void)send(wake_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool ring_clear_wakeups(int wake_fd) {
    char bytes[WAKEUPS_READ_AT_ONCE];
    ssize_t got = recv(wake_fd, bytes, sizeof bytes, MSG_DONTWAIT);
    return got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
}

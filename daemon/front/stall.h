/* Tells a slow client from one that has stopped. Progress is 64 KiB or a finished frame, in either direction.
 * The connection owns it; it starts zeroed, and reads no clock. */
#ifndef DAEMON_FRONT_STALL_H
#define DAEMON_FRONT_STALL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { STALL_PROGRESS_BYTES = 64 << 10 };

struct stall {
    uint64_t since_ms;
    size_t moved_bytes; /* since then */
    bool running;
};

static inline void stall_note_bytes(struct stall *stall, size_t bytes) {
    stall->moved_bytes += bytes;
}

static inline void stall_note_frame(struct stall *stall) {
    stall->moved_bytes = STALL_PROGRESS_BYTES;
}

/* For the last `ms` or so, it was the daemon that kept the client waiting. */
static inline void stall_excuse(struct stall *stall, uint64_t ms, uint64_t now_ms) {
    stall->since_ms = stall->since_ms + ms < now_ms ? stall->since_ms + ms : now_ms;
}

/* For how long the daemon has now been waiting on the client without progress. */
static inline uint64_t stall_update(struct stall *stall, bool waiting, uint64_t now_ms) {
    if (!waiting || !stall->running || stall->moved_bytes >= STALL_PROGRESS_BYTES)
        *stall = (struct stall){.since_ms = now_ms, .running = waiting};
    return now_ms - stall->since_ms;
}

#endif

/* The bytes of a ring: a submission queue and a completion queue in memory that one client shares with the
 * daemon. docs/ring.md describes the protocol. Any thread.
 *
 * There are no shared indices. A slot is published by its sequence number, so that a lone request moves one
 * cache line each way, and what seldom changes (names, labels, messages) lies apart and is written only when
 * it does. */
#ifndef PROTO_RING_H
#define PROTO_RING_H

#include <stdatomic.h>

#include "proto/product.h"
#include "proto/status.h"

enum {
    RING_MAGIC = 0x676e6972, /* "ring" */
    RING_LAYOUT = 1,
    RING_ENTRIES_DEFAULT = 256,
    RING_ENTRIES_MAX = 4096,
    RING_TEXT_BYTES = 1024,
};

/* Each flag has a pair of cache lines to itself, because processors prefetch lines in pairs. */
struct ring_header {
    uint32_t magic, layout, entries;
    _Atomic uint32_t failed; /* 1 once the device is lost */
    char unused_0[112];
    _Atomic uint32_t daemon_asleep;
    char unused_1[124];
    _Atomic uint32_t client_asleep;
    char unused_2[252];
};

enum {
    RING_NEW_TARGET = 1, /* ring_entry.flags: the slot's target applies from this entry on */
    RING_SEARCH = 2,     /* a search of the table that the target names, for the `top_k` best rows */
    RING_FILTER = 4      /* the slot's text is the search's filter, as a JSON object */
};

struct ring_entry {
    uint32_t sequence; /* the entry's number, counted from 1 and wrapping; written last */
    uint8_t flags, dtype, out_dtype, reduce;
    uint32_t rows, columns;
    uint64_t in_region, in_offset;
    uint64_t out_region, out_offset, out_size;
    uint32_t top_k, timeout_us;
};

enum { RING_HAS_MATRIX = 1, RING_HAS_LABEL = 2, RING_HAS_VERSION = 4 }; /* ring_target.flags */

/* Which matrix entries ask for. A ring starts with all zeros: the default one, in any version. */
struct ring_target {
    uint64_t flags;
    uint64_t version;
    char unused[48];
    char matrix[MATRIX_NAME_MAX + 1];
    char label[MATRIX_LABEL_MAX + 1];
};

enum {
    RING_NEW_LABEL = 1, /* ring_completion.flags: the slot's text is the label, from this result on */
    RING_RETRY = 2      /* the error is worth a retry */
};

struct ring_completion {
    uint32_t sequence; /* its entry's; written last */
    uint8_t status;    /* an enum status; unless it is STATUS_OK, the slot's text is the message */
    uint8_t flags, dtype, unused_0;
    uint32_t columns, unused_1;
    uint64_t version;
    uint64_t unused_2;
};

/* Where the parts of a mapped ring lie. */
struct ring_view {
    struct ring_header *header;
    struct ring_entry *entries;
    struct ring_completion *completions;
    struct ring_target *targets;
    char (*texts)[RING_TEXT_BYTES];
    uint32_t mask; /* entry number n has slot (n - 1) & mask */
};

static inline bool ring_entries_valid(uint64_t entries) {
    return entries >= 1 && entries <= RING_ENTRIES_MAX && (entries & (entries - 1)) == 0;
}

size_t ring_bytes(uint32_t entries);
struct ring_view ring_view_of(void *memory, uint32_t entries);

/* Release: the rest of the slot, its target or text, and its tensor are visible before the number is. */
static inline void ring_publish(uint32_t *sequence, uint32_t number) {
    __atomic_store_n(sequence, number, __ATOMIC_RELEASE);
}

/* Acquire: pairs with ring_publish. */
static inline bool ring_is_published(const uint32_t *sequence, uint32_t number) {
    return __atomic_load_n(sequence, __ATOMIC_ACQUIRE) == number;
}

/* Orders a store before a later load. A sleeper sets its flag, fences and looks for work; a publisher
 * publishes, fences and looks at the flag. So at least one of them sees the other. */
static inline void ring_fence(void) {
#if defined(__SANITIZE_THREAD__) /* which has no model of fences, but compiles this to one */
    static _Thread_local atomic_uint word;
    atomic_fetch_add(&word, 0);
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

/* After ring_fence: if the peer has said that it sleeps, clears its flag and writes it a byte. Never blocks.
 */
void ring_wake(_Atomic uint32_t *asleep, int wake_fd);

/* Discards the wakeups that have come. False if the peer has closed its end. Never blocks. */
bool ring_clear_wakeups(int wake_fd);

#endif

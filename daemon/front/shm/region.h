/* A region of shared host or device memory, the table that finds one by its id, and the checks that place a
 * request's tensors in regions. The loop thread changes the table; it and the engine thread read it. */
#ifndef DAEMON_FRONT_SHM_REGION_H
#define DAEMON_FRONT_SHM_REGION_H

#include "daemon/core/request.h"
#include "daemon/front/loop_queue.h"
#include "proto/frame.h"

enum {
    REGION_ALIGNMENT = 16,      /* of offsets */
    REGION_TABLE_SLOTS = 65536, /* a power of two */
    REGION_COUNT_MAX = 32768    /* over all clients, which keeps well below the kernel's count of mappings */
};

struct region {
    /* Fixed while the region is in the table. */
    uint64_t id;
    const void *owner;
    uint64_t size;
    struct backend_buffer buffer;

    /* Engine thread only. */
    uint32_t ring_holds;
    struct loop_task *on_last_hold; /* once it is out of the table: posted when no ring holds it */
};

/* Starts zeroed. A region's slot is its id modulo the size, and ids only grow. */
struct region_table {
    _Atomic(struct region *) slots[REGION_TABLE_SLOTS];
    uint64_t last_id;
};

/* Gives the region its id. The table must hold fewer than REGION_COUNT_MAX. */
void region_table_add(struct region_table *table, struct region *region);
/* The engine thread may go on reading the region until it next takes its recalls. */
void region_table_remove(struct region_table *table, const struct region *region);

/* The region `id` if it is `owner`'s, else NULL with an error about `field`. */
struct region *region_find(const struct region_table *table, const void *owner, const char *field,
                           uint64_t id, struct error *error);

/* The same, if `bytes` at `range` lie inside it. */
struct region *region_locate(const struct region_table *table, const void *owner, const char *field,
                             const struct frame_range *range, uint64_t bytes, struct error *error);

/* Points a validated request's A at `in` and its result at `out`, either of which may be NULL, and names
 * their regions in that order. Takes no hold, and neither locks nor allocates. */
MUST_CHECK bool region_place(const struct region_table *table, const void *owner,
                             const struct frame_range *in, const struct frame_range *out,
                             struct request *request, struct region *regions[2], struct error *error);

#endif

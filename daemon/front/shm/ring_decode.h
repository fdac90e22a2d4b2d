/* From a ring entry's bytes to a validated request. It works on private copies, which may hold any bytes at
 * all. The view's thread; locks and allocates only for a search's filter, or a changed catalog. */
#ifndef DAEMON_FRONT_SHM_RING_DECODE_H
#define DAEMON_FRONT_SHM_RING_DECODE_H

#include "daemon/front/shm/region.h"
#include "proto/ring.h"

struct ring_scope {
    struct registry_view *view;
    const struct region_table *regions;
    uint64_t tensor_bytes;
};

/* Validates the request and places its tensors in two of `owner`'s regions. On success the request holds a
 * reference to its matrix; a failure is counted in the stats. `text` is the slot's, and is copied if it is
 * needed. */
MUST_CHECK bool ring_decode(const struct ring_entry *entry, const struct ring_target *target,
                            const char text[RING_TEXT_BYTES], const struct ring_scope *scope,
                            const void *owner, struct request *request, struct region *regions[2],
                            struct error *error);

#endif

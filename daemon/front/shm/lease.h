/* The life that regions and rings have in common. Loop thread, except where a step says otherwise.
 *
 *   charged -> made (loader) -> serving -> recalled from the engine -> last hold gone -> unmade (loader) */
#ifndef DAEMON_FRONT_SHM_LEASE_H
#define DAEMON_FRONT_SHM_LEASE_H

#include "daemon/front/service.h"
#include "daemon/front/shm/rings.h"
#include "daemon/front/shm/tenant.h"

struct tenant {
    struct service *service;
    struct list serving;
    size_t lease_count, ring_count; /* at any step */
    bool closing;
    void (*closed)(void *context);
    void *closed_context;
    struct letter last_letter;
};

struct lease;

struct lease_kind {
    /* Loader thread. `make` leaves the client's descriptors in the call; if it fails, nothing is left. */
    bool (*make)(struct lease *, struct tenant_call *);
    void (*unmake)(struct lease *);
    /* Fills in the rest of the call. */
    bool (*serve)(struct lease *, struct tenant_call *);
    void (*recall)(struct lease *);
    bool is_ring;
};

/* The first member of a region's or a ring's own struct, which comes from calloc and is freed here. */
struct lease {
    const struct lease_kind *kind;
    struct tenant *tenant;
    uint64_t charged_bytes;

    struct list_node in_tenant;
    struct tenant_call *call; /* the alloc, ring or free that waits for it */
    size_t holds;             /* one until the engine has let go, and one for each request from the socket */
    struct loader_job job;
    struct rings_recall recall;
};

/* Takes a lease with its first group set, or NULL if memory ran out. A refusal frees it. */
MUST_CHECK bool lease_begin(struct lease *lease, struct tenant_call *call);
/* Ends a lease that is serving. `call` may be NULL. */
void lease_end(struct lease *lease, struct tenant_call *call);
void lease_drop_hold(struct lease *lease);

#endif

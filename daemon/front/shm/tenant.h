/* What one connection holds in shared memory: its regions and its rings. The connection owns it.
 * Loop thread only. Callbacks come once, and never before their call has returned. */
#ifndef DAEMON_FRONT_SHM_TENANT_H
#define DAEMON_FRONT_SHM_TENANT_H

#include "daemon/front/shm/region.h"

struct service;
struct tenant;

enum { TENANT_RINGS_MAX = 16 };

/* NULL if memory ran out. The service must be or have been ready. */
struct tenant *tenant_open(struct service *service);
/* Cancels ring work not yet begun, and ends every region and ring after the work that uses it. Calls
 * `closed` when all are gone and every tenant_call is done; the tenant is freed by then. */
void tenant_close(struct tenant *tenant, void (*closed)(void *context), void *context);

/* An op that waits for another thread. The caller owns it, sets `done`, and keeps it in place until then. */
struct tenant_call {
    void (*done)(struct tenant_call *); /* may free the call */

    /* Set before `done`. */
    struct error error; /* STATUS_OK, or why nothing was made */
    uint64_t region;    /* alloc */
    uint64_t size;      /* alloc and ring: the bytes to map */
    int fds[2];         /* to pass, in this order, with the reply's first byte; the caller closes them */
    size_t fd_count;
};

/* False is a refusal, with `call->error` set and no `done` to come. */
MUST_CHECK bool tenant_alloc(struct tenant *tenant, uint64_t size, bool device, struct tenant_call *call);
MUST_CHECK bool tenant_ring(struct tenant *tenant, uint64_t entries, struct tenant_call *call);
/* The id is unknown from now on. `done` comes once every hold is gone and the memory has been given back. */
MUST_CHECK bool tenant_free(struct tenant *tenant, uint64_t region, struct tenant_call *call);

/* Keeps a request's regions alive. All zeros holds nothing. */
struct tenant_hold {
    struct region *in, *out;
};

/* Points a validated request's A at `in` and its result at `out`; either may be NULL. Holds on success. */
MUST_CHECK bool tenant_place(struct tenant *tenant, const struct region_range *in,
                             const struct region_range *out, struct request *request,
                             struct tenant_hold *hold, struct error *error);
/* For a put: finds `bytes` of host memory at `in`. Holds on success. */
MUST_CHECK bool tenant_read(struct tenant *tenant, const struct region_range *in, uint64_t bytes,
                            struct buffer_ref *start, struct tenant_hold *hold, struct error *error);
/* As soon as the work is done, whether or not the tenant has been closed. Leaves `hold` all zeros. */
void tenant_release(struct tenant_hold *hold);

#endif

/* The life of a region or a ring. Loop thread only; the slow steps run on the loader's.
 *
 *   charged -> made -> in service -> recalled from the engine -> last hold gone -> unmapped -> discharged
 *
 * Its pages last for as long as its client keeps them mapped, so it is discharged only after that. */
#ifndef DAEMON_FRONT_SHM_SHM_OBJECT_H
#define DAEMON_FRONT_SHM_SHM_OBJECT_H

#include "daemon/front/exchange.h"
#include "daemon/front/shm/rings.h"

enum { SHM_RINGS_MAX = 16 }; /* of one connection */

enum shm_kind { SHM_HOST_REGION, SHM_DEVICE_REGION, SHM_RING };

/* The task of an exchange that makes or frees one. Its `prepare` sets the first group. */
struct shm_call {
    enum shm_kind kind;
    uint32_t entries; /* of a ring */
    uint64_t size;    /* the bytes to map, which a device may raise */

    struct error error;
    uint64_t region;
    int fds[2]; /* for the client, in this order; the caller closes them */
    size_t fd_count;
};

void shm_open_watch(struct service *service);
/* Once every session is gone. */
void shm_close_watch(void);

uint64_t shm_charged_bytes(const struct shm_call *call);
/* All limits but limits.memory_bytes, for which the caller has been admitted. */
MUST_CHECK bool shm_check_limits(const struct exchange *exchange, struct error *error);

/* These two are an operation's `run`. */
MUST_CHECK bool shm_create(struct exchange *exchange, struct error *error);
/* The id is unknown from now on. It completes once the requests that use the region have finished. */
MUST_CHECK bool shm_free_region(struct exchange *exchange, struct error *error);
/* For a cancelled session: ends its regions and rings, after the work that uses them. */
void shm_end_all(struct session *session);

/* Points a validated request's A at `in` and its result at `out`, either of which may be NULL, and holds
 * their regions. */
MUST_CHECK bool shm_hold_ranges(struct session *session, const struct frame_range *in,
                                const struct frame_range *out, struct request *request,
                                struct region *held[2], struct error *error);
/* Holds the region that has `bytes` of host memory at `in`; NULL if there is none. */
struct region *shm_hold_host_range(struct session *session, const struct frame_range *in, uint64_t bytes,
                                   struct error *error);
/* `region` may be NULL. */
void shm_release_region(struct region *region);

#endif

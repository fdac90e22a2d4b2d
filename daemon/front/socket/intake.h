/* Chooses which long payloads are read in each turn of the loop: the oldest few of those that have bytes
 * waiting. Read side by side they would all finish late, and together outgrow the processor's caches. A slow
 * sender holds nobody up, since it seldom has bytes waiting. The roster owns it. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_INTAKE_H
#define DAEMON_FRONT_SOCKET_INTAKE_H

#include "daemon/front/service.h"

enum { INTAKE_LEAST_BYTES = 1 << 20 }; /* a shorter payload is read whenever it comes */

/* A connection's place. It starts zeroed, but for `read`. */
struct intake_seat {
    void (*read)(struct intake_seat *, uint64_t waited_ms);
    struct list_node in_intake;
    bool seated;
    bool waiting; /* it has bytes, and `read` will be called */
    uint64_t waiting_since_ms;
    unsigned reads; /* since it sat down */
};

/* Starts as `{.service = service}`. */
struct intake {
    struct service *service;
    struct list seats; /* oldest first */
    size_t count;
    struct letter round;
    bool round_posted;
};

/* Says whether the connection is in the middle of a long payload. */
void intake_update(struct intake *intake, struct intake_seat *seat, bool seated);

/* Its socket is readable. False if it should read now, and true if it must wait for `read`. */
MUST_CHECK bool intake_defers(struct intake *intake, struct intake_seat *seat);

#endif

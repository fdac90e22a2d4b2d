/* Keeps payloads that arrive together from starving each other. Left alone, an overload fills the memory with
 * their first halves and drops them all. So for a moment after one has been dropped, another may begin only
 * if it fits beside the rest of those under way. The roster owns it, zeroed at first. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_INTAKE_H
#define DAEMON_FRONT_SOCKET_INTAKE_H

#include "daemon/front/service.h"

struct intake {
    uint64_t awaited_bytes; /* of the payloads being kept */
    uint64_t crowded_until_ms;
};

/* A payload has found no memory. */
void intake_note_drop(struct intake *intake, const struct service *service);

/* Whether to begin on a payload that, with its result, takes `bytes`. If not, STATUS_OVERLOADED. */
MUST_CHECK bool intake_admits(const struct intake *intake, const struct service *service, uint64_t bytes,
                              struct error *error);

#endif

/* The backend as the loader thread uses it, with each blocking call on show, so that the supervisor can tell
 * a hung driver from a slow disk. It lacks the engine's operations. Its holder owns it. */
#ifndef DAEMON_FRONT_LIFECYCLE_TIMED_BACKEND_H
#define DAEMON_FRONT_LIFECYCLE_TIMED_BACKEND_H

#include <stdatomic.h>

#include "daemon/backend/backend.h"

struct timed_backend {
    struct backend backend; /* closing it closes the real one */
    struct backend *real;
    /* Any thread may read these. */
    _Atomic uint64_t call;       /* grows at the start and at the end of each, so it is odd during one */
    _Atomic uint64_t call_bytes; /* the memory that the latest one works on, where that is known */
};

void timed_backend_init(struct timed_backend *timed, struct backend *real);

#endif

/* The backend as the loader uses it, with each blocking call on show, so that the supervisor can tell
 * a hung driver from a slow disk. It lacks the engine's operations. The caller owns it. */
#ifndef DAEMON_FRONT_SUPERVISION_TIMED_BACKEND_H
#define DAEMON_FRONT_SUPERVISION_TIMED_BACKEND_H

#include <stdatomic.h>

#include "daemon/backend/backend.h"

/* One call of each kind may be under way at once. */
enum call_kind { CALL_ON_MATRIX, CALL_ON_BUFFER, CALL_KINDS };

/* Any thread may read these. */
struct timed_call {
    _Atomic uint64_t count; /* grows at the start and at the end of each, so it is odd during one */
    _Atomic uint64_t bytes; /* the memory that the latest one works on, where that is known */
};

struct timed_backend {
    struct backend backend; /* closing it closes the real one */
    struct backend *real;
    struct timed_call calls[CALL_KINDS];
};

void timed_backend_init(struct timed_backend *timed, struct backend *real);

#endif

/* The rest of a request with a long body, served outside libmicrohttpd. The library copies a body twice, in
 * small pieces and on the loop, and can answer only before it, and then closes, or after it. Here rows go
 * straight between the socket and the pool, on workers when several do, and `overloaded` leaves in mid-body.
 * The connection goes back to the library when its next request comes. It frees itself. Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_DETOUR_H
#define DAEMON_FRONT_HTTP_DETOUR_H

#include "daemon/front/http/visit.h"

enum { DETOUR_LEAST_BYTES = DISCARD_LEAST_BYTES };

/* Becomes the visit's carrier, and takes over `fd`, a descriptor of its socket. With
 * `exact`, `left_bytes` of the body are unread. Else at most so many are, the reply is `overloaded`, and the
 * connection ends with the body. False if it cannot be done now, and nothing has changed. */
MUST_CHECK bool detour_begin(struct visit *visit, int fd, uint64_t left_bytes, bool exact);

#endif

/* An HTTP connection that has been answered in the middle of its request's body, the rest of which is still
 * to be dropped. libmicrohttpd can answer only before a body, and then closes, or after it. So the connection
 * is taken from the library, and given back at the start of its next request. It frees itself. Loop thread
 * only.
 */
#ifndef DAEMON_FRONT_HTTP_LEFTOVER_H
#define DAEMON_FRONT_HTTP_LEFTOVER_H

#include "daemon/front/http/visit.h"

/* Sends the visit's reply, which is JSON, and goes on with a copy of its descriptor, so the library must now
 * close its own. With `exact`, `left_bytes` of the body are unread; else at most so many, and the connection
 * ends with them. False if it cannot be done now, and nothing has been sent. */
MUST_CHECK bool leftover_take_over(struct visit *visit, uint64_t left_bytes, bool exact);

/* Every so often: closes those whose clients have stalled. */
void leftovers_inspect(struct site *site);
/* False if there is none. */
bool leftovers_close_oldest(struct site *site);

#endif

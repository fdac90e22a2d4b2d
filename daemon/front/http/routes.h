/* Which page answers an HTTP request, and who may ask for it. Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_ROUTES_H
#define DAEMON_FRONT_HTTP_ROUTES_H

#include "daemon/front/http/exchange.h"

/* Replies, or sets the exchange's reader. `model` is the name in the path, or NULL where it has none. */
typedef void route_fn(struct exchange *exchange, const char *model);

void routes_dispatch(struct exchange *exchange, const char *method, const char *path);

#endif

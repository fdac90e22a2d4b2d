/* Which page answers an HTTP request, and who may ask for it. Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_ROUTES_H
#define DAEMON_FRONT_HTTP_ROUTES_H

#include "daemon/front/http/visit.h"

/* Replies, or sets the visit's reader. `model` is the name in the path, or NULL where it has none. */
typedef void route_fn(struct visit *visit, const char *model);

void routes_dispatch(struct visit *visit, const char *method, const char *path);

#endif

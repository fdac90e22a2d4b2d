/* Which operation answers an HTTP request, and who may ask for it. On the request's thread. */
#ifndef DAEMON_FRONT_ROUTES_H
#define DAEMON_FRONT_ROUTES_H

#include "daemon/front/http/request.h"

http_dispatch_fn routes_dispatch;

#endif

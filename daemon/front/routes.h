/* Which page answers an HTTP request, and who may ask for it. Loop thread only. */
#ifndef DAEMON_FRONT_ROUTES_H
#define DAEMON_FRONT_ROUTES_H

#include "daemon/front/http/visit.h"

dispatch_fn routes_dispatch;

#endif

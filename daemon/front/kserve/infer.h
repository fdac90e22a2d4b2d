/* One KServe inference, from its headers to its reply: read the JSON, validate, read A into the pinned pool,
 * run it on the engine and write the response. Long JSON is read and written off the loop. Loop thread only.
 */
#ifndef DAEMON_FRONT_KSERVE_INFER_H
#define DAEMON_FRONT_KSERVE_INFER_H

#include "daemon/front/http/routes.h"

route_fn infer_begin;

#endif

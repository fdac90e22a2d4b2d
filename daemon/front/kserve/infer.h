/* Reads a KServe inference request: its headers, then its JSON, off the loop if that is long, and once it is
 * valid, A into the pinned pool. Loop thread only. */
#ifndef DAEMON_FRONT_KSERVE_INFER_H
#define DAEMON_FRONT_KSERVE_INFER_H

#include "daemon/front/http/visit.h"

route_fn infer_begin;

#endif

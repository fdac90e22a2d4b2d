/* The pages that probes, balancers and Prometheus ask for. None waits for another thread. Loop thread only.
 */
#ifndef DAEMON_FRONT_HTTP_MONITOR_H
#define DAEMON_FRONT_HTTP_MONITOR_H

#include "daemon/front/http/visit.h"

route_fn monitor_health, monitor_live, monitor_ready, monitor_metrics;

#endif

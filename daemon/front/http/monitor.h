/* The pages that probes, balancers and Prometheus ask for. None waits for memory or the device. */
#ifndef DAEMON_FRONT_HTTP_MONITOR_H
#define DAEMON_FRONT_HTTP_MONITOR_H

#include "daemon/front/exchange.h"

extern const struct operation monitor_health, monitor_live, monitor_ready, monitor_metrics;

#endif

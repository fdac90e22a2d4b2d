/* The CPU backend. */
#ifndef DAEMON_BACKEND_CPU_CPU_H
#define DAEMON_BACKEND_CPU_CPU_H

#include "daemon/backend/backend.h"

backend_open_fn cpu_backend_open;

#endif

/* How many cores this process may use. Any thread. */
#ifndef DAEMON_SUPPORT_CORE_LIMIT_H
#define DAEMON_SUPPORT_CORE_LIMIT_H

#include <stdint.h>

/* The lesser of the calling thread's affinity and its cgroup's quota. */
uint32_t core_limit_count(void);

#endif

/* How much memory this process may use. Any thread. */
#ifndef DAEMON_SUPPORT_MEMORY_LIMIT_H
#define DAEMON_SUPPORT_MEMORY_LIMIT_H

#include <stdint.h>

/* The least of the machine's memory and the limits of this process's cgroup and its ancestors. */
uint64_t memory_limit_bytes(void);

#endif

/* The limits that this process's control group and its ancestors set, in version 1 or 2. Any thread.
 * `root` stands before /proc and /sys, and is empty but in tests. UINT64_MAX is no limit.
 * libuv looks at no ancestor, and so misses the limits of a systemd slice. */
#ifndef DAEMON_SUPPORT_CGROUP_H
#define DAEMON_SUPPORT_CGROUP_H

#include <stdint.h>

uint64_t cgroup_memory_bytes(const char *root);

/* The CPU quota, rounded up to whole cores. */
uint64_t cgroup_cores(const char *root);

#endif

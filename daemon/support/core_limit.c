#include "daemon/support/core_limit.h"

#include <sched.h>

#include "daemon/support/cgroup.h"
#include "proto/arithmetic.h"

uint32_t core_limit_count(void) {
    cpu_set_t set;
    uint64_t cores = sched_getaffinity(0, sizeof set, &set) == 0 ? (uint64_t)CPU_COUNT(&set) : 1;
    return (uint32_t)least(cores, cgroup_cores(""));
}

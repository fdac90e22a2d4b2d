#include "daemon/support/memory_limit.h"

#include <unistd.h>

#include "daemon/support/cgroup.h"
#include "proto/arithmetic.h"

uint64_t memory_limit_bytes(void) {
    uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    return least(bytes, cgroup_memory_bytes(""));
}

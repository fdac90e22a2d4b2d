#include "daemon/support/core_limit.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

uint32_t core_limit_count(void) {
    cpu_set_t set;
    uint64_t cores = sched_getaffinity(0, sizeof set, &set) == 0 ? (uint64_t)CPU_COUNT(&set) : 1;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (file == NULL)
        return (uint32_t)cores;
    char line[64]; /* "QUOTA PERIOD", or "max PERIOD" */
    if (fgets(line, sizeof line, file) != NULL) {
        char *rest;
        uint64_t quota = strtoull(line, &rest, 10);
        uint64_t period = strtoull(rest, NULL, 10);
        if (quota > 0 && period > 0 && quota < cores * period)
            cores = (quota + period - 1) / period;
    }
    (void)fclose(file);
    return (uint32_t)cores;
}

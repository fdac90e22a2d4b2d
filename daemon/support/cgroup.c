#include "daemon/support/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/arithmetic.h"

/* The number at `index` in a file's first line. A missing file, "max" and -1 all give UINT64_MAX. */
static uint64_t read_number(const char *folder, const char *name, int index) {
    char path[3 * PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return UINT64_MAX;
    char line[64];
    long long number = 0;
    for (char *at = fgets(line, sizeof line, file); at && index >= 0; index--)
        number = strtoll(at, &at, 10);
    (void)fclose(file);
    return number > 0 ? (uint64_t)number : UINT64_MAX;
}

static uint64_t memory_limit_in(const char *folder) {
    return least(read_number(folder, "memory.max", 0), read_number(folder, "memory.limit_in_bytes", 0));
}

static uint64_t cores_in(const char *folder) {
    uint64_t quota_us = least(read_number(folder, "cpu.max", 0), read_number(folder, "cpu.cfs_quota_us", 0));
    uint64_t period_us =
        least(read_number(folder, "cpu.max", 1), read_number(folder, "cpu.cfs_period_us", 0));
    return quota_us == UINT64_MAX || period_us == UINT64_MAX ? UINT64_MAX : divide_up(quota_us, period_us);
}

/* Each line of /proc/self/cgroup is ID:CONTROLLERS:GROUP. Version 1 mounts each set of controllers under
 * its own name, and version 2 names none. */
static uint64_t least_limit(const char *root, uint64_t (*limit_in)(const char *folder)) {
    char line[PATH_MAX];
    (void)snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "re");
    if (!groups)
        return UINT64_MAX;
    uint64_t limit = UINT64_MAX;
    while (fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        char *group = line;
        (void)strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        for (char *slash = group; slash;) {
            char folder[2 * PATH_MAX];
            (void)snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, group);
            limit = least(limit, limit_in(folder));
            if ((slash = strrchr(group, '/')))
                *slash = '\0';
        }
    }
    (void)fclose(groups);
    return limit;
}

uint64_t cgroup_memory_bytes(const char *root) {
    return least_limit(root, memory_limit_in);
}

uint64_t cgroup_cores(const char *root) {
    return least_limit(root, cores_in);
}

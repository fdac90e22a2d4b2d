#include "daemon/support/memory_limit.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A missing file and the word "max" both set no limit. */
static uint64_t lower_to_file(uint64_t bytes, const char *mount, const char *group, const char *name) {
    char path[2 * PATH_MAX];
    (void)snprintf(path, sizeof path, "%s%s/%s", mount, group, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return bytes;
    char line[32];
    uint64_t limit = fgets(line, sizeof line, file) ? strtoull(line, NULL, 10) : 0;
    (void)fclose(file);
    return limit != 0 && limit < bytes ? limit : bytes;
}

static uint64_t lower_to_ancestors(uint64_t bytes, const char *mount, char *group, const char *name) {
    for (;;) {
        bytes = lower_to_file(bytes, mount, group, name);
        char *slash = strrchr(group, '/');
        if (!slash)
            return bytes;
        *slash = '\0';
    }
}

/* uv_get_constrained_memory looks at no ancestor, and so misses the limit of a systemd slice. */
uint64_t memory_limit_bytes(void) {
    uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return bytes;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        char *version_1 = strstr(line, ":memory:");
        if (strncmp(line, "0::", strlen("0::")) == 0)
            bytes = lower_to_ancestors(bytes, "/sys/fs/cgroup", line + strlen("0::"), "memory.max");
        else if (version_1)
            bytes = lower_to_ancestors(bytes, "/sys/fs/cgroup/memory", version_1 + strlen(":memory:"),
                                       "memory.limit_in_bytes");
    }
    (void)fclose(groups);
    return bytes;
}

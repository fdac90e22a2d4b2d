/* Shares the daemon's limits among users, by one rule: a user may take more of something only if a seventh
 * of what they then hold stays free. So one user can have seven eighths, the next seven eighths of the rest,
 * and so on. A user is a uid on the socket, or all of HTTP together. Loop thread only. */
#ifndef DAEMON_FRONT_MEMORY_QUOTA_H
#define DAEMON_FRONT_MEMORY_QUOTA_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "daemon/core/list.h"

#define QUOTA_HTTP_USER ((uid_t)-1)

enum resource {
    RESOURCE_MEMORY,        /* bytes, regions included */
    RESOURCE_REGION_BYTES,  /* of regions and rings */
    RESOURCE_WAITERS_BYTES, /* held by requests that wait for more */
    RESOURCE_REGIONS,       /* regions and rings */
    RESOURCE_CONNECTIONS,
    RESOURCE_DESCRIPTORS,
    RESOURCE_COUNT
};

enum { QUOTA_HELD_PER_FREE = 7 };

struct quota {
    uint64_t limit[RESOURCE_COUNT], used[RESOURCE_COUNT];
    struct list users;
};

struct user {
    struct quota *quota;
    struct list_node in_quota;
    uid_t uid;
    size_t references;
    uint64_t held[RESOURCE_COUNT];
    size_t exchanges;    /* on the socket */
    struct list waiting; /* this and the next are admission's own */
    bool passed_over;
};

/* Finds or adds a user, and takes a reference. NULL if memory ran out. */
struct user *quota_user(struct quota *quota, uid_t uid);
void quota_release_user(struct user *user);

/* The rule, for a user who would hold `held` of `used` in all. */
static inline bool quota_rule(uint64_t held, uint64_t used, uint64_t limit) {
    return used <= limit && held / QUOTA_HELD_PER_FREE <= limit - used;
}

/* The most that one user can ever hold. */
static inline uint64_t quota_most(const struct quota *quota, enum resource resource) {
    return quota->limit[resource] - quota->limit[resource] / (QUOTA_HELD_PER_FREE + 1);
}

static inline bool quota_allows(const struct user *user, enum resource resource, uint64_t more) {
    const struct quota *quota = user->quota;
    return quota_rule(user->held[resource] + more, quota->used[resource] + more, quota->limit[resource]);
}

/* Counts a change, whatever the rule says. */
static inline void quota_add(struct user *user, enum resource resource, int64_t change) {
    user->held[resource] += (uint64_t)change;
    user->quota->used[resource] += (uint64_t)change;
}

#endif

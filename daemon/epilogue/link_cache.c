#include "daemon/epilogue/link_cache.h"

#include <stdlib.h>

enum { CACHE_ENTRIES = 8 };

static struct entry {
    struct link_key key;
    struct binary cubin;
    struct error log;
    uint64_t last_use;
} entries[CACHE_ENTRIES];

static uint64_t uses;

static struct binary copy_of(struct binary binary) {
    char *data = malloc(binary.bytes + 1);
    return (struct binary){data ? memcpy(data, binary.data, binary.bytes) : NULL, binary.bytes};
}

struct link_key link_cache_key(const char *ir, struct span kernels, const char *target) {
    return (struct link_key){XXH3_128bits(ir, strlen(ir)), XXH3_128bits(kernels.start, kernels.bytes),
                             XXH3_128bits(target, strlen(target))};
}

bool link_cache_find(const struct link_key *key, struct binary *cubin, struct error *log) {
    for (struct entry *entry = entries; entry < entries + CACHE_ENTRIES; entry++) {
        if (entry->cubin.data && memcmp(&entry->key, key, sizeof *key) == 0) {
            entry->last_use = ++uses;
            *log = entry->log;
            *cubin = copy_of(entry->cubin);
            return cubin->data != NULL;
        }
    }
    return false;
}

void link_cache_add(const struct link_key *key, struct binary cubin, const struct error *log) {
    struct entry *oldest = entries;
    for (struct entry *entry = entries; entry < entries + CACHE_ENTRIES; entry++) {
        if (entry->last_use < oldest->last_use)
            oldest = entry;
    }
    free(oldest->cubin.data);
    *oldest = (struct entry){*key, copy_of(cubin), *log, ++uses};
}

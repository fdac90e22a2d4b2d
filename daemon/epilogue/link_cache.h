/* The last few cubins, so that a reload, a put, or many layers with one epilogue link it once. One thread at
 * a time. */
#ifndef DAEMON_EPILOGUE_LINK_CACHE_H
#define DAEMON_EPILOGUE_LINK_CACHE_H

#include <xxhash.h>

#include "daemon/epilogue/compiler.h"

struct link_key {
    XXH128_hash_t ir, kernels, target;
};

struct link_key link_cache_key(const char *ir, struct span kernels, const char *target);

/* Gives a copy of the cubin, and the warnings that came with it. */
bool link_cache_find(const struct link_key *key, struct binary *cubin, struct error *log);

/* Keeps a copy, if there is memory for one, in place of the entry that was used longest ago. */
void link_cache_add(const struct link_key *key, struct binary cubin, const struct error *log);

#endif

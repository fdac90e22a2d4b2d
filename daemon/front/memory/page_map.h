/* Which pages of a slab are in use, one bit for each. The caller owns the words, which start zeroed. */
#ifndef DAEMON_FRONT_MEMORY_PAGE_MAP_H
#define DAEMON_FRONT_MEMORY_PAGE_MAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline size_t page_map_words(size_t pages) {
    return (pages + 63) / 64;
}

/* Marks the lowest free run of `count` pages among `pages`, so that light traffic keeps to the same few. */
bool page_map_take(uint64_t *words, size_t pages, size_t count, size_t *first);
void page_map_give(uint64_t *words, size_t first, size_t count);

#endif

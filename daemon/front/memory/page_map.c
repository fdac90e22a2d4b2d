#include "daemon/front/memory/page_map.h"

/* The first page in [from, end) that is `used`, or is not; `end` if there is none. */
static size_t find(const uint64_t *words, size_t from, size_t end, bool used) {
    while (from < end) {
        uint64_t matches = (used ? words[from / 64] : ~words[from / 64]) >> (from % 64);
        if (matches != 0) {
            from += (size_t)__builtin_ctzll(matches);
            break;
        }
        from += 64 - from % 64;
    }
    return from < end ? from : end;
}

static void flip(uint64_t *words, size_t first, size_t count) {
    while (count > 0) {
        size_t shift = first % 64;
        size_t bits = count < 64 - shift ? count : 64 - shift;
        words[first / 64] ^= (bits == 64 ? UINT64_MAX : (UINT64_C(1) << bits) - 1) << shift;
        first += bits;
        count -= bits;
    }
}

bool page_map_take(uint64_t *words, size_t pages, size_t count, size_t *first) {
    for (size_t start = find(words, 0, pages, false); start + count <= pages;) {
        size_t end = find(words, start, start + count, true);
        if (end == start + count) {
            flip(words, start, count);
            *first = start;
            return true;
        }
        start = find(words, end, pages, false);
    }
    return false;
}

void page_map_give(uint64_t *words, size_t first, size_t count) {
    flip(words, first, count);
}

#include "kernels/cpu/accumulate.h"

#include <string.h>

enum {
    BLOCK_DEPTH = 512, /* 64 KiB of a strip, which stays near the core while every row passes over it */
    PACK_DEPTH = 128,
};

const struct accumulator *accumulator_find(const char *name) {
    static const struct accumulator *const fastest_first[] = {
#ifdef __x86_64__
        &accumulator_avx512, &accumulator_avx2,
#endif
        &accumulator_portable, NULL};
    for (const struct accumulator *const *path = fastest_first; *path != NULL; path++) {
        if ((strcmp(name, "auto") == 0 || strcmp(name, (*path)->name) == 0) && (*path)->available())
            return *path;
    }
    return NULL;
}

void accumulate_strip(const struct accumulator *accumulator, const struct strip_block *whole) {
    memset(whole->sums, 0, sizeof(float) * whole->rows * STRIP_COLUMNS);
    struct strip_block block = *whole;
    uint32_t step = whole->type == VALUES_F32 ? F32_CHAIN_K : BLOCK_DEPTH;
    for (uint32_t k = 0; k < whole->depth; k += step) {
        block.a = whole->a + k;
        block.b = whole->b + (size_t)k * STRIP_COLUMNS * value_bytes(whole->type);
        block.depth = whole->depth - k < step ? whole->depth - k : step;
        accumulator->add(&block);
    }
}

/* The rows all belong to one strip. Going through K in steps keeps the scattered writes in the cache. */
__attribute__((always_inline)) static inline void pack_strip(char *to, size_t k, size_t rows,
                                                             const char *from, size_t bytes) {
    for (size_t first = 0; first < k; first += PACK_DEPTH) {
        size_t end = k - first < PACK_DEPTH ? k : first + PACK_DEPTH;
        for (size_t row = 0; row < rows; row++) {
            for (size_t i = first; i < end; i++)
                memcpy(to + (i * STRIP_COLUMNS + row) * bytes, from + (row * k + i) * bytes, bytes);
        }
    }
}

void accumulate_pack(void *strips, enum value_type type, uint32_t k, uint32_t first_row, uint32_t rows,
                     const void *weights) {
    for (size_t done = 0; done < rows;) {
        size_t row = first_row + done;
        size_t column = row % STRIP_COLUMNS;
        size_t count = rows - done < STRIP_COLUMNS - column ? rows - done : STRIP_COLUMNS - column;
        char *to = (char *)strips + ((row - column) * k + column) * value_bytes(type);
        const char *from = (const char *)weights + done * k * value_bytes(type);
        if (type == VALUES_F32)
            pack_strip(to, k, count, from, sizeof(float));
        else
            pack_strip(to, k, count, from, sizeof(uint16_t));
        done += count;
    }
}

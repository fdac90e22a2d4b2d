#include "kernels/cpu/accumulate.h"

#include <string.h>

enum {
    BLOCK_DEPTH = 512, /* 64 KiB of a panel, which stays near the core while every row passes over it */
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

void accumulate_panel(const struct accumulator *accumulator, const struct panel_block *whole) {
    memset(whole->sums, 0, sizeof(float) * whole->rows * PANEL_COLUMNS);
    struct panel_block block = *whole;
    for (uint32_t k = 0; k < whole->depth; k += BLOCK_DEPTH) {
        block.a = whole->a + k;
        block.b = whole->b + (size_t)k * PANEL_COLUMNS;
        block.depth = whole->depth - k < BLOCK_DEPTH ? whole->depth - k : BLOCK_DEPTH;
        accumulator->add(&block);
    }
}

/* The rows all belong to one panel. Going through K in steps keeps the scattered writes in the cache. */
static void pack_panel(uint16_t *to, size_t k, size_t rows, const char *from) {
    for (size_t first = 0; first < k; first += PACK_DEPTH) {
        size_t end = k - first < PACK_DEPTH ? k : first + PACK_DEPTH;
        for (size_t row = 0; row < rows; row++) {
            for (size_t i = first; i < end; i++)
                memcpy(&to[i * PANEL_COLUMNS + row], from + (row * k + i) * sizeof *to, sizeof *to);
        }
    }
}

void accumulate_pack(uint16_t *panels, uint32_t k, uint32_t first_row, uint32_t rows, const void *weights) {
    for (size_t done = 0; done < rows;) {
        size_t row = first_row + done;
        size_t column = row % PANEL_COLUMNS;
        size_t count = rows - done < PANEL_COLUMNS - column ? rows - done : PANEL_COLUMNS - column;
        pack_panel(panels + (row - column) * k + column, k, count,
                   (const char *)weights + done * k * sizeof *panels);
        done += count;
    }
}

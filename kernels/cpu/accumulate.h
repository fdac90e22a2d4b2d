/* The CPU's products. Every path computes each value as one chain of fp32 fused multiply-adds, from +0 and
 * with K ascending, and vectorises across columns only, so all give the same bits. Any thread. */
#ifndef KERNELS_CPU_ACCUMULATE_H
#define KERNELS_CPU_ACCUMULATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Weights are kept in 16 bits, in panels of this many columns, each laid out [K][PANEL_COLUMNS]. */
enum { PANEL_COLUMNS = 64 };

/* Some rows of A, and a stretch of K in one panel. */
struct panel_block {
    const float *a;
    size_t a_pitch;    /* in values */
    const uint16_t *b; /* aligned to 64 bytes; finite */
    uint32_t rows, depth;
    bool bf16;
    float *sums; /* [rows][PANEL_COLUMNS], aligned to 64 bytes */
};

/* One instruction set's way to add a block's products to its sums. */
struct accumulator {
    const char *name;
    bool (*available)(void);
    void (*add)(const struct panel_block *);
    uint32_t relative_cost; /* roughly the time of a multiply-add, the widest path's being 1 */
};

/* The named path, or for "auto" the fastest; NULL if this processor cannot run it. */
const struct accumulator *accumulator_find(const char *name);

/* Sets the sums of `whole`, which covers all of K. */
void accumulate_panel(const struct accumulator *accumulator, const struct panel_block *whole);

/* Copies `rows` × `k` packed weights, which need not be aligned, to their places among the panels. */
void accumulate_pack(uint16_t *panels, uint32_t k, uint32_t first_row, uint32_t rows, const void *weights);

extern const struct accumulator accumulator_avx512, accumulator_avx2, accumulator_portable;

#endif

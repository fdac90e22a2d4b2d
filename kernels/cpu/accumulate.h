/* The CPU's products. With 16-bit weights each value is one chain of fp32 fused multiply-adds, from +0 and
 * with K ascending; with f32 weights it has the order of kernels/numerics.h. Every path vectorises across
 * columns only, so all give the same bits. Any thread. */
#ifndef KERNELS_CPU_ACCUMULATE_H
#define KERNELS_CPU_ACCUMULATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/numerics.h"

/* Weights are kept in strips of this many columns, each laid out [K][STRIP_COLUMNS]. */
enum { STRIP_COLUMNS = 64 };

/* Some rows of A, and a stretch of K in one strip. */
struct strip_block {
    const float *a;
    size_t a_pitch; /* in values */
    const char *b;  /* aligned to 64 bytes; finite */
    uint32_t rows, depth;
    enum value_type type; /* of the weights; a block of f32 is at most one chain deep */
    float *sums;          /* [rows][STRIP_COLUMNS], aligned to 64 bytes */
};

/* One instruction set's way to add a block's products to its sums. */
struct accumulator {
    const char *name;
    bool (*available)(void);
    void (*add)(const struct strip_block *);
    uint32_t relative_cost; /* roughly the time of a multiply-add, the widest path's being 1 */
};

/* The named path, or for "auto" the fastest; NULL if this processor cannot run it. */
const struct accumulator *accumulator_find(const char *name);

/* Sets the sums of `whole`, which covers all of K. */
void accumulate_strip(const struct accumulator *accumulator, const struct strip_block *whole);

/* Copies `rows` × `k` packed weights, which need not be aligned, to their places among the strips. */
void accumulate_pack(void *strips, enum value_type type, uint32_t k, uint32_t first_row, uint32_t rows,
                     const void *weights);

extern const struct accumulator accumulator_avx512, accumulator_avx2, accumulator_portable;

#endif

/* The k best of a row whose values come a stretch at a time, columns ascending. Any thread.
 * Larger is better, NaN is worst, and ties (-0 and +0 too) go to the lower column. */
#ifndef KERNELS_CPU_SELECT_H
#define KERNELS_CPU_SELECT_H

#include <stdint.h>

/* `heap` has room for `k` entries, and needs no clearing before column 0. */
void select_add(uint64_t *heap, uint32_t k, const float *values, uint32_t first_column, uint32_t count);

/* Writes the best first, with the canonical NaN, and uses up the heap. At least `k` values must have come. */
void select_finish(uint64_t *heap, uint32_t k, float *values, int32_t *indices);

#endif

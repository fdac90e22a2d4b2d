/* What happens to one row of f32 values before and after its product, as kernels/numerics.h lays down. Any
 * thread. */
#ifndef KERNELS_CPU_ROW_H
#define KERNELS_CPU_ROW_H

#include "kernels/numerics.h"

/* Scales the row to length one. A row of zeros stays as it is. */
void row_normalize(float *values, uint32_t count);

/* Scales the row by two to the power of its row_shift, which it returns. */
int row_bring_into_range(enum value_type type, float *values, uint32_t count);

void row_scale(float *values, uint32_t count, int shift);
void row_clamp_cosines(float *values, uint32_t count);

#endif

/* The values of `random:NxK` matrices: roughly standard normal, and the same on every machine. A value
 * depends on the seed, its row and its column alone, so a client can compute any row. Any thread. */
#ifndef PROTO_RANDOM_MATRIX_H
#define PROTO_RANDOM_MATRIX_H

#include <stdint.h>

/* Fills the first `k` values of a row. A matrix holds them rounded to its dtype by dtype_narrow.
 * `random:NxK` has seed 0, and `random:NxK:SEED` another. */
void random_matrix_row(uint64_t seed, uint64_t row, uint32_t k, float *values);

#endif

/* A table's exact scores on the CPU, by the procedure of kernels/score.h. Any thread. */
#ifndef KERNELS_CPU_SCORE_H
#define KERNELS_CPU_SCORE_H

#include "kernels/score.h"

/* The sum of a vector's squares, in the order of SCORE_SUMS. */
double score_squares(const float *values, uint32_t dim);

/* Makes a query what its scores are computed from. False if it fails `score_takes`. */
bool score_prepare_query(enum metric metric, float *query, uint32_t dim);

/* The score in the plainest way. `row` holds stored values of `type`, widened. Both pass `score_takes`. */
float score_reference(enum metric metric, enum value_type type, uint32_t dim, const float *query,
                      const float *row);

/* The sum of products, or of squared differences, over `pitch` values: a multiple of SCORE_SUMS. */
typedef float score_sum_fn(bool differences, enum value_type type, const float *query, const void *row,
                           uint32_t pitch);
score_sum_fn score_sum_portable, score_sum_avx2;

#endif

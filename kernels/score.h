/* The parts of a table's scoring that the CPU and the GPU share. docs/search-method.md states it for users.
 */
#ifndef KERNELS_SCORE_H
#define KERNELS_SCORE_H

#include <math.h>

#include "kernels/numerics.h"

enum metric { METRIC_DOT, METRIC_COSINE, METRIC_L2 };

/* Term i of a sum goes to partial sum i % SCORE_SUMS, by a fused multiply-add, from +0 and with i ascending.
 * The partial sums are then folded in halves: j + 16 onto j, then j + 8, and so on. */
enum { SCORE_SUMS = 32 };

/* Whether a vector may be a row or a query, given the sum of its squares as a double. A length of at most
 * 2^62 keeps every dot product and squared distance finite. NaN and infinity fail. */
NUMERICS bool score_takes(enum metric metric, double squares) {
    return squares <= (metric == METRIC_COSINE ? 0x1p300 : 0x1p124);
}

/* What a cosine's query is multiplied by, as doubles, before anything else. */
NUMERICS double score_inverse_length(double squares) {
    return squares > 0 ? 1 / sqrt(squares) : 0;
}

/* The power of two by which a row is multiplied when it is written. It keeps a cosine's sum in f32's range.
 */
NUMERICS float score_row_scale(enum metric metric, double squares) {
    if (metric != METRIC_COSINE)
        return 1;
    return squares < 0x1p-80 ? 0x1p90F : squares > 0x1p80 ? 0x1p-90F : 1;
}

/* One over the length of the row as it is kept, or 0 if that is next to nothing. */
NUMERICS float score_row_factor(double squares, float scale) {
    squares *= (double)scale * scale;
    return squares > 0x1p-200 ? (float)score_inverse_length(squares) : 0;
}

/* To nearest even. For finite values that stay finite. */
NUMERICS uint32_t score_round_to_bf16(uint32_t bits) {
    return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

/* Searches rank by *merit*, of which more is better: the score, or under L2 its negative. Adding zero turns
 * -0 into +0. */
NUMERICS float score_merit(enum metric metric, float sum, float row_factor) {
    if (metric == METRIC_COSINE)
        sum = clamp_cosine(sum * row_factor);
    return (metric == METRIC_L2 ? -sum : sum) + 0.0F;
}

/* Also gives the merit of a score. */
NUMERICS float score_of_merit(enum metric metric, float merit) {
    return (metric == METRIC_L2 ? -merit : merit) + 0.0F;
}

#endif

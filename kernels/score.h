/* The parts of a table's scoring that the CPU and the GPU share. docs/search-method.md states it for users.
 */
#ifndef KERNELS_SCORE_H
#define KERNELS_SCORE_H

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

#endif

/* Seeded vectors for the search benchmark and the search tests: ordinary kinds, and those that are hard on
 * the screen. One thread. */
#ifndef BENCH_SEARCH_DATA_H
#define BENCH_SEARCH_DATA_H

#include <stdbool.h>
#include <stdint.h>

enum data_kind {
    DATA_GAUSSIAN,
    DATA_COMMON,     /* a common direction, with all cosines near 0.8 */
    DATA_CLUSTERED,  /* a common direction and clusters of 1,000 rows, one after another */
    DATA_OFFSET,     /* every value near 100 */
    DATA_DUPLICATES, /* of only seven vectors, one of them zero */
    DATA_OPPOSITES,  /* the centre or its negative, changed in the last places: f32 rounding decides */
    DATA_SPIKE,      /* one huge value in each, at any place */
    DATA_DECADES,    /* lengths over eight decades */
    DATA_EXTREMES,   /* from subnormals to nearly the greatest length; beyond f16 */
    DATA_ALIGNED,   /* rounding errors that point along the other side or against it, and so meet the bound */
    DATA_NEAR_TIES, /* rows that differ widely only where queries are zero, so the screen rules none out */
    DATA_KINDS
};

extern const char *const data_names[DATA_KINDS];

/* The next of a sequence of random numbers. */
uint64_t data_random(uint64_t *state);

/* The same arguments give the same vector. */
void data_vector(enum data_kind kind, bool is_query, uint64_t number, uint32_t dim, float *values);

#endif

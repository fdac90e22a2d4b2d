/* The reductions of a row whose values come a stretch at a time, columns ascending. Any thread.
 * Each stretch but the last is a multiple of FOLD_COLUMNS, so the order of operations depends on N alone. */
#ifndef KERNELS_CPU_FOLD_H
#define KERNELS_CPU_FOLD_H

#include <stdbool.h>
#include <stdint.h>

enum { FOLD_COLUMNS = 64 };

struct fold {
    double sum; /* for logsumexp, of exp(value - most) */
    float least, most;
    bool saw_nan, saw_number;
};

struct fold fold_start(void);

/* A row takes just one of these. */
void fold_sum(struct fold *fold, const float *values, uint32_t count);
void fold_extremes(struct fold *fold, const float *values, uint32_t count);
void fold_exponentials(struct fold *fold, const float *values, uint32_t count);

/* After fold_exponentials. */
float fold_logsumexp(const struct fold *fold);

#endif

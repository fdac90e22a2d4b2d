#include "kernels/cpu/fold.h"

#include <math.h>

static uint32_t block_size(uint32_t first, uint32_t count) {
    return count - first < FOLD_COLUMNS ? count - first : FOLD_COLUMNS;
}

struct fold fold_start(void) {
    return (struct fold){.least = INFINITY, .most = -INFINITY};
}

/* Each block has a chain of its own, so that the processor can overlap them. */
void fold_sum(struct fold *fold, const float *values, uint32_t count) {
    for (uint32_t first = 0; first < count; first += FOLD_COLUMNS) {
        double sum = 0;
        for (uint32_t i = 0; i < block_size(first, count); i++)
            sum += values[first + i];
        fold->sum += sum;
    }
}

void fold_extremes(struct fold *fold, const float *values, uint32_t count) {
    float least = fold->least;
    float most = fold->most;
    uint32_t nans = 0;
    for (uint32_t i = 0; i < count; i++) {
        least = values[i] < least ? values[i] : least;
        most = values[i] > most ? values[i] : most;
        nans += isnan(values[i]) != 0;
    }
    fold->least = least;
    fold->most = most;
    fold->saw_nan |= nans > 0;
    fold->saw_number |= nans < count;
}

void fold_exponentials(struct fold *fold, const float *values, uint32_t count) {
    for (uint32_t first = 0; first < count; first += FOLD_COLUMNS) {
        double before = fold->most;
        fold_extremes(fold, values + first, block_size(first, count));
        double most = fold->most;
        if (isinf(most))
            continue;
        if (most > before)
            fold->sum *= exp(before - most);
        for (uint32_t i = 0; i < block_size(first, count); i++)
            fold->sum += exp(values[first + i] - most);
    }
}

float fold_logsumexp(const struct fold *fold) {
    if (fold->saw_nan)
        return NAN;
    return isinf(fold->most) ? fold->most : (float)(fold->most + log(fold->sum));
}

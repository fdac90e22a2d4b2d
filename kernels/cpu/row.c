#include "kernels/cpu/row.h"

#include <math.h>
#include <string.h>

static double sum_squares(const float *values, uint32_t count) {
    double sums[SQUARES_SUMS] = {0};
    for (uint32_t k = 0; k < count; k++)
        sums[k / SQUARES_RUN % SQUARES_SUMS] += (double)values[k] * values[k];
    double total = 0;
    for (double *fold = sums; fold < sums + SQUARES_SUMS; fold += SQUARES_FOLD) {
        for (int half = SQUARES_FOLD / 2; half > 0; half /= 2) {
            for (int i = 0; i < half; i++)
                fold[i] += fold[i + half];
        }
        total += fold[0];
    }
    return total;
}

void row_normalize(float *values, uint32_t count) {
    double squares = sum_squares(values, count);
    double scale = squares == 0 ? 1 : 1 / sqrt(squares);
    for (uint32_t i = 0; i < count; i++)
        values[i] = (float)(values[i] * scale);
}

int row_bring_into_range(enum value_type type, float *values, uint32_t count) {
    uint32_t largest = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits &= 0x7fffffff;
        largest = bits > largest ? bits : largest;
    }
    int shift = row_shift(type, largest);
    if (shift != 0)
        row_scale(values, count, shift);
    return shift;
}

void row_scale(float *values, uint32_t count, int shift) {
    float scale = ldexpf(1, shift);
    for (uint32_t i = 0; i < count; i++)
        values[i] *= scale;
}

void row_clamp_cosines(float *values, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        values[i] = clamp_cosine(values[i]);
}

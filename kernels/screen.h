/* The screen's arithmetic, which the CPU and the GPU share: from the product of two vectors rounded to int8,
 * an interval that holds their exact merit. docs/search-method.md derives it.
 *
 * Before it is rounded, a vector loses its part in common with the table's other rows. Under L2 that is the
 * table's *centre*, its mean. Otherwise the centre is the mean's direction, and the vector loses its
 * component along it. What remains is the *residual*. Any centre gives right answers. */
#ifndef KERNELS_SCREEN_H
#define KERNELS_SCREEN_H

#include "kernels/score.h"

/* What is measured while a vector is rounded. The sums are in f32, with SCORE_SUMS partial sums. */
struct screen_measures {
    float along;   /* the vector's product with the centre; under L2, the sum of its residual's squares */
    float largest; /* magnitude in the residual */
    float error_squares, rounded_squares;
};

struct screen_row {
    float step; /* the value of 1 in its int8 copy; never 0 */
    float along;
    float error, length; /* at least the lengths of the rounding error and of the rounded residual */
} __attribute__((aligned(16)));

struct screen_query {
    float step, along, offset;                        /* for the estimate */
    float per_error, per_length, per_along, constant; /* for the slack on either side of it */
};

/* Larger vectors could overflow the bound. They are rounded to zeros, and always scored exactly. */
NUMERICS bool screen_takes(enum metric metric, float along, float largest) {
    return largest <= 0x1p30F && (metric == METRIC_L2 || fabsf(along) <= 0x1p37F);
}

NUMERICS float screen_step(float largest) {
    return largest > 127 * 0x1p-44F ? largest / 127 : 0x1p-44F;
}

/* To the nearest whole number of steps. */
NUMERICS float screen_round(float value, float inverse_step) {
    return (value * inverse_step + 0x1.8p23F) - 0x1.8p23F;
}

/* At least the true length, whatever rounding and underflow did to the sum of squares. */
NUMERICS float screen_length(float squares) {
    return sqrtf(squares) * (1 + 0x1p-10F) + 0x1p-60F;
}

NUMERICS struct screen_row screen_row_of(enum metric metric, struct screen_measures measures) {
    struct screen_row row = {1, 0, INFINITY, 0};
    if (screen_takes(metric, measures.along, measures.largest)) {
        row.step = screen_step(measures.largest);
        row.along = measures.along;
        row.error = screen_length(measures.error_squares);
        row.length = screen_length(measures.rounded_squares);
    }
    return row;
}

/* `residual_squares` is the sum of the residual's squares before rounding. */
NUMERICS struct screen_query screen_query_of(enum metric metric, uint32_t dim,
                                             struct screen_measures measures, float residual_squares) {
    struct screen_query query = {1, 0, 0, 1, 0, 0, INFINITY};
    if (!screen_takes(metric, measures.along, measures.largest))
        return query;
    uint32_t roundings = (dim + SCORE_SUMS - 1) / SCORE_SUMS + 8; /* at most, in any one sum */
    float rounding = (float)(8 * roundings) * 0x1p-24F;
    float length = screen_length(residual_squares), error = screen_length(measures.error_squares);
    if (metric == METRIC_L2) {
        query.step = 2 * screen_step(measures.largest);
        query.along = -1;
        query.offset = -measures.along;
        query.per_error = 2 * length;
        query.per_length = 2 * error;
        query.per_along = rounding;
        query.constant = rounding * measures.along + 0x1p-70F;
    } else {
        query.step = screen_step(measures.largest);
        query.along = measures.along;
        query.per_along = rounding * (fabsf(measures.along) + length);
        query.per_error = length + query.per_along;
        query.per_length = error + query.per_along;
        query.constant = 0x1p-70F;
    }
    return query;
}

NUMERICS float screen_estimate(struct screen_query query, struct screen_row row, int32_t product) {
    return query.step * (row.step * (float)product) + (query.along * row.along + query.offset);
}

NUMERICS float screen_slack(struct screen_query query, struct screen_row row) {
    return (query.per_error * row.error + query.per_length * row.length) +
           (query.per_along * fabsf(row.along) + query.constant);
}

/* The mean is taken over this many evenly spaced slots. Outside L2, each row counts at length one. */
enum { SCREEN_SAMPLES = 1024 };

NUMERICS uint32_t screen_sample_slot(uint32_t sample, uint32_t slots) {
    return slots <= SCREEN_SAMPLES ? sample : (uint32_t)((uint64_t)sample * slots / SCREEN_SAMPLES);
}

/* The mean is taken twice, the second time without the samples that lie far from the first. Otherwise a few
 * outliers, or the last rows left behind by a drift, would pull it away from all the others. */
NUMERICS bool screen_is_typical(double distance_squares, double spread_squares) {
    return distance_squares <= 1.25 * spread_squares;
}

/* Whether to round every row again, given the squared distance from the old mean to the new one, and the
 * samples' mean squared distance from the new one. */
NUMERICS bool screen_has_drifted(double shift_squares, double spread_squares) {
    return shift_squares > spread_squares / 16;
}

/* What the mean is multiplied by to give the centre. */
NUMERICS double screen_centre_scale(enum metric metric, double mean_squares) {
    return metric == METRIC_L2 ? 1 : mean_squares > 0x1p-40 ? 1 / sqrt(mean_squares) : 0;
}

#endif

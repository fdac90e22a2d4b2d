#include "daemon/loader/check.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "daemon/support/log.h"

enum { TERMS_MAX = 1024, TALL_N = 1 << 20, EPILOGUE_POINTS = 9 };

/* A row of A has a power of four of values that are ±1, spread over K, and zeros between. Scaled to length
 * one it is exact in every dtype, and the rounding of its sums stays small however deep the matrix is. */
static uint32_t term_column(const struct check *check, uint32_t row, uint32_t term) {
    uint64_t k = check->matrix->k;
    uint64_t first = term * k / check->terms;
    uint64_t width = (term + 1) * k / check->terms - first;
    return (uint32_t)(first + width - 1 - row % width);
}

static float term_sign(uint32_t row, uint32_t term) {
    uint32_t mixed = (term * CHECK_ROWS + row + 1) * 0x9e3779b1U;
    return ((mixed ^ mixed >> 15) * 0x85ebca6bU) >> 31 ? -1.0F : 1.0F;
}

static float unit_scale(const struct check *check) {
    return 1 / sqrtf((float)check->terms);
}

/* Evenly spread, the first and the last among them. */
static uint32_t sampled_column(const struct check *check, uint32_t sample) {
    return sample == 0 ? 0 : (uint32_t)((uint64_t)sample * (check->matrix->n - 1) / (check->columns - 1));
}

void check_begin(struct check *check, const struct matrix *matrix, const struct definition *definition,
                 const float *vectors) {
    *check = (struct check){.matrix = matrix,
                            .definition = definition,
                            .vectors = vectors,
                            .rows = matrix->n > TALL_N ? 1 : CHECK_ROWS,
                            .columns = matrix->n < CHECK_COLUMNS ? matrix->n : CHECK_COLUMNS,
                            .terms = 1};
    while (check->terms < TERMS_MAX && 4 * check->terms <= matrix->k)
        check->terms *= 4;
}

void check_observe(struct check *check, uint32_t first_row, uint32_t rows, const void *weights) {
    size_t bytes = dtype_bytes(check->matrix->dtype);
    double scale = unit_scale(check);
    for (; check->seen < check->columns && sampled_column(check, check->seen) < first_row + rows;
         check->seen++) {
        const char *b = (const char *)weights +
                        (size_t)(sampled_column(check, check->seen) - first_row) * check->matrix->k * bytes;
        for (uint32_t row = 0; row < check->rows; row++) {
            struct check_sum *sum = &check->sums[check->seen][row];
            for (uint32_t term = 0; term < check->terms; term++) {
                float weight = 0;
                dtype_widen(check->matrix->dtype, b + term_column(check, row, term) * bytes, &weight, 1);
                sum->value += scale * term_sign(row, term) * weight;
                sum->magnitude += scale * fabsf(weight);
            }
        }
    }
}

struct range {
    double low, high;
};

/* Twice the worst case of an fp32 accumulator that truncates, and that flushes what is denormal. */
static struct range sum_range(const struct check *check, const struct check_sum *sum) {
    double slack = (check->terms + 16) * (2 * FLT_EPSILON * sum->magnitude + 2 * FLT_MIN);
    double value = check->matrix->normalize ? fmax(-1, fmin(sum->value, 1)) : sum->value;
    return (struct range){value - slack, value + slack};
}

/* What the epilogue makes of the values in `x`, widened for another machine's exp and tanh. False where that
 * is not finite throughout. */
static bool epilogue_range(const struct check *check, uint32_t column, struct range x, struct range *y) {
    *y = (struct range){INFINITY, -INFINITY};
    for (int i = 0; i < EPILOGUE_POINTS; i++) {
        float value = (float)(x.low + (x.high - x.low) * i / (EPILOGUE_POINTS - 1));
        epilogue_evaluate(check->definition->epilogue, check->vectors, column, 1, &value);
        if (!isfinite(value))
            return false;
        *y = (struct range){fmin(y->low, value), fmax(y->high, value)};
    }
    double slack = y->high - y->low + 1e-3 * (fabs(y->low) + fabs(y->high)) + 1e-5;
    *y = (struct range){y->low - slack, y->high + slack};
    return true;
}

struct comparison {
    uint32_t compared, wrong;
    uint32_t column; /* of the last wrong value, as are the rest */
    double wanted, got;
};

static struct comparison compare(const struct check *check, const float *c) {
    struct comparison comparison = {0};
    for (uint32_t sample = 0; sample < check->columns; sample++) {
        uint32_t column = sampled_column(check, sample);
        for (uint32_t row = 0; row < check->rows; row++) {
            const struct check_sum *sum = &check->sums[sample][row];
            struct range range = sum_range(check, sum);
            if (sum->magnitude > FLT_MAX / 2 ||
                (check->definition->epilogue && !epilogue_range(check, column, range, &range)))
                continue;
            double got = c[(size_t)row * check->matrix->n + column];
            comparison.compared++;
            if (!(got >= range.low && got <= range.high))
                comparison = (struct comparison){comparison.compared, comparison.wrong + 1, column,
                                                 (range.low + range.high) / 2, got};
        }
    }
    return comparison;
}

/* An epilogue may jump, or magnify rounding, between the points that were tried, so with one it takes most of
 * several values to fail. With fastmath no result is promised at all. */
static bool conclude(const struct comparison *comparison, const struct definition *definition,
                     struct error *error) {
    if (comparison->wrong == 0 || (definition->epilogue && (comparison->wrong <= CHECK_ROWS ||
                                                            2 * comparison->wrong <= comparison->compared)))
        return true;
    error_set(
        error, STATUS_RELOAD_FAILED,
        "its checked product is wrong in %u of %u values: column %u should be %g, got %g; the device or "
        "this build is faulty",
        comparison->wrong, comparison->compared, comparison->column, comparison->wanted, comparison->got);
    if (!definition->epilogue || !definition->entry.fastmath)
        return false;
    log_line(LEVEL_WARNING, "matrix \"%s\": %s, unless fastmath is the cause", definition->entry.name,
             error->message);
    return true;
}

bool check_run(const struct check *check, struct engine *engine, struct matrix *matrix, struct error *error) {
    const struct definition *definition = check->definition;
    float *a = calloc((size_t)check->rows * ((size_t)matrix->k + matrix->n), sizeof *a);
    if (!a)
        return error_set(error, STATUS_OVERLOADED, "out of memory for its checked product");
    float *c = a + (size_t)check->rows * matrix->k;
    float scale = matrix->normalize ? 1 : unit_scale(check);
    for (uint32_t row = 0; row < check->rows; row++) {
        for (uint32_t term = 0; term < check->terms; term++)
            a[(size_t)row * matrix->k + term_column(check, row, term)] = scale * term_sign(row, term);
    }
    bool ok = engine_try_matrix(engine, matrix, a, check->rows, c, error);
    /* Raw IR has no reference; it only has to run. */
    if (ok && (!definition->epilogue || epilogue_runs_on_cpu(definition->epilogue))) {
        struct comparison comparison = compare(check, c);
        ok = conclude(&comparison, definition, error);
    }
    free(a);
    return ok;
}

#include "daemon/loader/converter.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "proto/wide_row.h"

/* Few enough to stay in the second-level cache, and at least one row. */
enum { STEP_VALUES = MATRIX_K_MAX, SUMS = 4 };

static bool needs_no_change(const struct converter *converter) {
    const struct source *source = converter->source;
    return !converter->normalize && !source->format.big_endian &&
           element_dtype(source->format.element) == source->dtype;
}

bool converter_open(struct source *source, bool normalize, struct converter *converter, struct error *error) {
    uint32_t rows = STEP_VALUES / source->k < source->n ? STEP_VALUES / source->k : source->n;
    size_t values = (size_t)rows * source->k;
    *converter = (struct converter){.source = source, .normalize = normalize, .step_rows = rows};
    converter->weights = malloc(values * dtype_bytes(source->dtype));
    converter->raw = needs_no_change(converter) ? converter->weights : malloc(rows * source->row_bytes);
    converter->row = malloc(source->k * sizeof *converter->row);
    converter->wide_row = malloc(source->k * sizeof *converter->wide_row);
    return (converter->weights && converter->raw && converter->row && converter->wide_row) ||
           error_set(error, STATUS_OVERLOADED, "out of memory");
}

void converter_close(struct converter *converter) {
    if (converter->raw != converter->weights)
        free(converter->raw);
    free(converter->weights);
    free(converter->row);
    free(converter->wide_row);
}

/* Rounds to odd, so that rounding the result to 16 bits gives what rounding `value` directly would. */
static float narrow_to_odd(double value) {
    float nearest = (float)value;
    if ((double)nearest == value || !isfinite(nearest))
        return nearest;
    uint32_t bits = 0;
    memcpy(&bits, &nearest, sizeof bits);
    bits = (fabs((double)nearest) > fabs(value) ? bits - 1 : bits) | 1;
    memcpy(&nearest, &bits, sizeof bits);
    return nearest;
}

/* Returns the column of a value that is not finite, or `k`. Doubles hold the square of any float. */
static uint32_t scale_to_length_one(float *row, uint32_t k) {
    double sums[SUMS] = {0};
    for (uint32_t i = 0; i < k; i++)
        sums[i % SUMS] += (double)row[i] * row[i];
    double length = sqrt(sums[0] + sums[1] + sums[2] + sums[3]);
    for (uint32_t i = 0; !isfinite(length) && i < k; i++) {
        if (!isfinite(row[i]))
            return i;
    }
    double scale = length > 0 ? 1 / length : 0;
    for (uint32_t i = 0; i < k; i++)
        row[i] = (float)(row[i] * scale);
    return k;
}

static void widen_row(struct converter *converter, const char *raw) {
    const struct source *source = converter->source;
    if (source->format.element != ELEMENT_F64) {
        stored_tensor_widen(&source->format, raw, converter->row, source->k);
        return;
    }
    for (size_t i = 0; i < source->k; i++) {
        double value = stored_tensor_value(&source->format, raw + i * sizeof value);
        converter->wide_row[i] = value;
        converter->row[i] = source->dtype == DTYPE_F32 ? (float)value : narrow_to_odd(value);
    }
    if (converter->normalize) /* which undoes any scaling */
        (void)wide_row_narrow(converter->wide_row, converter->row, source->k);
}

static const char *raw_row(const struct converter *converter, size_t row) {
    return (const char *)converter->raw + row * converter->source->row_bytes;
}

static char *rounded_row(const struct converter *converter, size_t row) {
    return (char *)converter->weights + row * converter->source->k * dtype_bytes(converter->source->dtype);
}

/* Returns the index of a value that cannot be scaled, or the count of values. */
static size_t convert(struct converter *converter, uint32_t rows) {
    const struct source *source = converter->source;
    size_t k = source->k;
    if (source->format.element == ELEMENT_F32 && !source->format.big_endian && !converter->normalize) {
        dtype_narrow(source->dtype, converter->raw, converter->weights, rows * k);
        return rows * k;
    }
    for (size_t row = 0; row < rows; row++) {
        widen_row(converter, raw_row(converter, row));
        size_t bad = converter->normalize ? scale_to_length_one(converter->row, source->k) : k;
        if (bad < k)
            return row * k + bad;
        dtype_narrow(source->dtype, converter->row, rounded_row(converter, row), k);
    }
    return rows * k;
}

static const char *way_out(const struct source *source, bool fits_f32) {
    return source->dtype != DTYPE_F32 && fits_f32
               ? "set the matrix's \"dtype\" to \"f32\", or scale the weights"
               : "scale the weights";
}

static bool refuse_value(const struct converter *converter, uint32_t first_row, size_t index,
                         struct error *error) {
    const struct source *source = converter->source;
    double value = stored_tensor_value(&source->format, (const char *)converter->raw +
                                                            index * element_bytes(source->format.element));
    size_t position[2] = {first_row + index / source->k, index % source->k};
    if (isnan(value) || isinf(value))
        error_set(error, STATUS_BAD_REQUEST,
                  "%s, and weights must be finite; repair them, for example with numpy.nan_to_num",
                  isnan(value) ? "NaN" : "infinite");
    else
        error_set(error, STATUS_BAD_REQUEST, "%g, which overflows %s (at most %s); %s down", value,
                  dtype_name(source->dtype), source->dtype == DTYPE_F16 ? "65504" : "about 3.4e38",
                  way_out(source, isfinite((float)value)));
    return error_prefix(error, "%s: the weight at row %zu, column %zu is ", source->origin,
                        position[source->transposed], position[!source->transposed]);
}

static bool check_losses(const struct converter *converter, uint32_t first_row, uint32_t rows,
                         struct error *error) {
    const struct source *source = converter->source;
    for (uint32_t row = 0; row < rows; row++) {
        struct rounding_loss loss;
        if (stored_tensor_row_is_ruined(&source->format, raw_row(converter, row), source->dtype,
                                        rounded_row(converter, row), source->k, &loss))
            return error_set(
                error, STATUS_BAD_REQUEST,
                "%s: the weights in %s %u are at most %.3g, too small for %s: rounding would put "
                "them %.3g%% off; %s up",
                source->origin, source->transposed ? "column" : "row", first_row + row, loss.largest,
                dtype_name(source->dtype), 100 * loss.share, way_out(source, loss.largest > 0x1p-120));
    }
    return true;
}

bool converter_step(struct converter *converter, uint32_t first_row, uint32_t rows, struct error *error) {
    struct source *source = converter->source;
    if (!source->read(source, first_row, rows, converter->raw, error))
        return false;
    size_t count = (size_t)rows * source->k;
    size_t bad = needs_no_change(converter) ? count : convert(converter, rows);
    if (bad == count)
        bad = dtype_find_not_finite(source->dtype, converter->weights, count);
    if (bad < count)
        return refuse_value(converter, first_row, bad, error);
    /* A row of length one is never too small. */
    return !source->narrowed_from || converter->normalize || check_losses(converter, first_row, rows, error);
}

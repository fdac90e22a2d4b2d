#include "daemon/loader/converter.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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
    converter->weights = malloc(values * sizeof *converter->weights);
    converter->raw = needs_no_change(converter) ? converter->weights : malloc(rows * source->row_bytes);
    converter->row = malloc(source->k * sizeof *converter->row);
    return (converter->weights && converter->raw && converter->row) ||
           error_set(error, STATUS_OVERLOADED, "out of memory");
}

void converter_close(struct converter *converter) {
    if (converter->raw != converter->weights)
        free(converter->raw);
    free(converter->weights);
    free(converter->row);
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

/* Returns the index of a value that cannot be scaled, or the count of values. */
static size_t convert(struct converter *converter, uint32_t rows) {
    const struct source *source = converter->source;
    const struct stored_tensor *format = &source->format;
    size_t k = source->k;
    if (format->element == ELEMENT_F32 && !format->big_endian && !converter->normalize) {
        (void)dtype_narrow(source->dtype, converter->raw, converter->weights, rows * k);
        return rows * k;
    }
    for (size_t row = 0; row < rows; row++) {
        const char *raw = (const char *)converter->raw + row * source->row_bytes;
        if (format->element == ELEMENT_F64 && !converter->normalize) {
            for (size_t i = 0; i < k; i++)
                converter->row[i] = narrow_to_odd(stored_tensor_value(format, raw + i * sizeof(double)));
        } else {
            stored_tensor_widen(format, raw, converter->row, k);
        }
        size_t bad = converter->normalize ? scale_to_length_one(converter->row, source->k) : k;
        if (bad < k)
            return row * k + bad;
        (void)dtype_narrow(source->dtype, converter->row, converter->weights + row * k, k);
    }
    return rows * k;
}

/* Returns `count` if all are finite. Blocks of a fixed length let the compiler vectorise the common case. */
static size_t find_not_finite(enum dtype dtype, const uint16_t *weights, size_t count) {
    enum { BLOCK = 256 };
    uint16_t exponent = dtype == DTYPE_F16 ? 0x7c00 : 0x7f80;
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK) {
        uint16_t found = 0;
        for (size_t i = 0; i < BLOCK; i++)
            found |= (weights[at + i] & exponent) == exponent;
        if (found)
            break;
    }
    while (at < count && (weights[at] & exponent) != exponent)
        at++;
    return at;
}

static bool refuse(const struct converter *converter, uint32_t first_row, size_t index, struct error *error) {
    const struct source *source = converter->source;
    double value = stored_tensor_value(&source->format, (const char *)converter->raw +
                                                            index * element_bytes(source->format.element));
    size_t position[2] = {first_row + index / source->k, index % source->k};
    if (isnan(value) || isinf(value))
        error_set(error, STATUS_BAD_REQUEST,
                  "%s, and weights must be finite; repair them, for example with numpy.nan_to_num",
                  isnan(value) ? "NaN" : "infinite");
    else if (source->dtype == DTYPE_F16 && isfinite((float)value))
        error_set(error, STATUS_BAD_REQUEST,
                  "%g, which overflows f16 (at most 65504); set the matrix's \"dtype\" to \"bf16\", or scale "
                  "the weights down",
                  value);
    else
        error_set(error, STATUS_BAD_REQUEST, "%g, which overflows both f16 and bf16; scale the weights down",
                  value);
    return error_prefix(error, "%s: the weight at row %zu, column %zu is ", source->origin,
                        position[source->transposed], position[!source->transposed]);
}

bool converter_step(struct converter *converter, uint32_t first_row, uint32_t rows, struct error *error) {
    struct source *source = converter->source;
    if (!source->read(source, first_row, rows, converter->raw, error))
        return false;
    size_t count = (size_t)rows * source->k;
    size_t bad = needs_no_change(converter) ? count : convert(converter, rows);
    if (bad == count)
        bad = find_not_finite(source->dtype, converter->weights, count);
    return bad == count || refuse(converter, first_row, bad, error);
}

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/front/json/document.h"
#include "daemon/front/ops/gemm.h"
#include "proto/wide_row.h"

enum { INDEX_BYTES = 11, ROW_BYTES = 3, KEY_BYTES = 16 }; /* each with its commas and brackets */

bool gemm_decode_rows(struct exchange *exchange, const json_t *list, bool nested, struct error *error) {
    struct gemm *gemm = exchange->task;
    size_t columns = exchange->frame.shape[1], count = exchange->frame.shape[0] * columns;
    gemm->rows_form = ROWS_F64_DECODED;
    if (count == 0)
        return true;
    gemm->decoded = malloc(count * sizeof *gemm->decoded);
    if (gemm->decoded == NULL)
        return budget_host_exhausted(error);
    exchange->decoded_bytes = count * sizeof *gemm->decoded;
    for (size_t i = 0; i < count; i++) {
        const json_t *number =
            nested ? json_array_get(json_array_get(list, i / columns), i % columns) : json_array_get(list, i);
        if (!document_read_number(number, &gemm->decoded[i], error))
            return error_prefix(error, "A[%zu][%zu]: ", i / columns, i % columns);
    }
    return true;
}

bool gemm_decode_a(struct exchange *exchange, const json_t *rows, struct error *error) {
    struct frame *frame = &exchange->frame;
    size_t count = json_array_size(rows);
    size_t columns = count == 0 ? frame->shape[1] : json_array_size(json_array_get(rows, 0));
    for (size_t i = 0; i < count; i++) {
        const json_t *row = json_array_get(rows, i);
        if (!json_is_array(row))
            return error_set(error, STATUS_BAD_REQUEST,
                             "a[%zu] must be a list of numbers, got %s; even one row is written [[1,2]]", i,
                             frame_describe(row));
        if (json_array_size(row) != columns)
            return error_set(error, STATUS_SHAPE_MISMATCH, "a[%zu] must have %zu columns like a[0], got %zu",
                             i, columns, json_array_size(row));
    }
    if (frame_has(frame, FIELD_SHAPE) && (frame->shape[0] != count || frame->shape[1] != columns))
        return error_set(error, STATUS_SHAPE_MISMATCH,
                         "\"shape\" is [%" PRIu64 ",%" PRIu64
                         "] but \"a\" is [%zu,%zu]; \"shape\" may be left out",
                         frame->shape[0], frame->shape[1], count, columns);
    frame->shape[0] = count;
    frame->shape[1] = columns;
    return gemm_decode_rows(exchange, rows, true, error);
}

static char *row_at(const struct row_store *store, size_t row_bytes, uint64_t row) {
    struct buffer_ref place = row_store_at(store, row_bytes, row, &(uint64_t){1});
    return (char *)place.buffer->host + place.offset;
}

/* Without scaling. False if a value overflows or, where the client meant f64, the row loses its digits. */
static bool round_row(const double *from, float *to, size_t count, bool meant_f64) {
    double largest = 0;
    bool exact = true;
    for (size_t i = 0; i < count; i++) {
        to[i] = (float)from[i];
        if (isfinite(from[i])) {
            largest = fmax(largest, fabs(from[i]));
            exact &= to[i] == from[i];
        }
    }
    return isfinite((float)largest) && (largest >= FLT_MIN || exact || !meant_f64);
}

/* f64 rows in the body are narrowed where they lie, to the front of their chunk. */
void gemm_narrow_rows(struct gemm *gemm) {
    const struct request *request = &gemm->request;
    size_t k = request->matrix->k;
    bool meant_f64 = gemm->exchange->frame.dtype == DTYPE_NONE;
    for (gemm->bad_row = 0; gemm->bad_row < request->rows; gemm->bad_row++) {
        uint64_t row = gemm->bad_row;
        const double *from = gemm->rows_form == ROWS_F64_DECODED
                                 ? gemm->decoded + row * k
                                 : (const double *)row_at(&request->a, k * sizeof(double), row);
        if (gemm->exponents != NULL)
            gemm->exponents[row] = wide_row_scale(from, gemm->narrowed, k);
        else if (meant_f64 && request->matrix->normalize)
            (void)wide_row_narrow(from, gemm->narrowed, k);
        else if (!round_row(from, gemm->narrowed, k, meant_f64))
            return;
        memcpy(row_at(&request->a, request->a_row_bytes, row), gemm->narrowed, request->a_row_bytes);
    }
}

double gemm_result(const struct gemm *gemm, uint64_t row, uint32_t column) {
    const struct request *request = &gemm->request;
    enum dtype dtype = request->options.out_dtype;
    float value = 0;
    dtype_widen(dtype, row_at(&request->c, request->c_row_bytes, row) + column * dtype_bytes(dtype), &value,
                1);
    return gemm->exponents != NULL ? ldexp(value, gemm->exponents[row]) : value;
}

int32_t gemm_index(const struct gemm *gemm, uint64_t row, uint32_t column) {
    return ((const int32_t *)row_at(&gemm->request.indices, gemm->request.indices_row_bytes, row))[column];
}

uint64_t gemm_rows_bound(const struct gemm *gemm) {
    const struct request *request = &gemm->request;
    uint64_t numbers = product_columns(&request->options, request->matrix->n);
    uint64_t row_bytes =
        numbers * TEXT_NUMBER_BYTES + (uint64_t)request->options.top_k * INDEX_BYTES + 2 * ROW_BYTES;
    return request->rows * row_bytes + 2 * KEY_BYTES;
}

static void write_list(const struct gemm *gemm, struct text *text, bool indices) {
    const struct request *request = &gemm->request;
    text_add(text, indices ? ",\"indices\":[" : ",\"c\":[");
    for (uint64_t row = 0; row < request->rows; row++) {
        text_add(text, row == 0 ? "[" : ",[");
        for (uint32_t column = 0; column < product_columns(&request->options, request->matrix->n); column++) {
            text_add_bytes(text, ",", column != 0);
            if (indices)
                text_add_count(text, (uint32_t)gemm_index(gemm, row, column));
            else
                text_add_number(text, gemm_result(gemm, row, column));
        }
        text_add(text, "]");
    }
    text_add(text, "]");
}

void gemm_write_rows(const struct gemm *gemm, struct text *text) {
    write_list(gemm, text, false);
    if (gemm->request.options.top_k != 0)
        write_list(gemm, text, true);
}

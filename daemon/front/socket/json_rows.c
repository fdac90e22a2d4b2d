#include "daemon/front/socket/json_rows.h"

#include <string.h>

#include "daemon/front/json/json_number.h"

enum { INDEX_BYTES = 11, ROW_BYTES = 3, KEY_BYTES = 16 }; /* each with its commas and brackets */

typedef void write_value_fn(struct text *text, const char *row, uint32_t column, enum dtype dtype);

static void write_number(struct text *text, const char *row, uint32_t column, enum dtype dtype) {
    float value = 0;
    char digits[JSON_NUMBER_BYTES];
    dtype_widen(dtype, row + column * dtype_bytes(dtype), &value, 1);
    text_add_bytes(text, digits, json_number_write(value, digits));
}

static void write_index(struct text *text, const char *row, uint32_t column, enum dtype dtype) {
    (void)dtype;
    uint32_t index = 0;
    memcpy(&index, row + column * sizeof index, sizeof index);
    text_add_count(text, index);
}

static void write_rows(struct text *text, const struct request *request, const struct tensor *tensor,
                       size_t row_bytes, write_value_fn *write_value) {
    uint32_t columns = product_columns(&request->options, request->matrix->n);
    text_add(text, "[");
    for (uint64_t i = 0; i < request->rows; i++) {
        const char *row = tensor_span(tensor, i * row_bytes).iov_base;
        text_add(text, i == 0 ? "[" : ",[");
        for (uint32_t j = 0; j < columns; j++) {
            text_add_bytes(text, ",", j != 0);
            write_value(text, row, j, request->options.out_dtype);
        }
        text_add(text, "]");
    }
    text_add(text, "]");
}

uint64_t json_rows_bound(const struct request *request) {
    uint64_t numbers = product_columns(&request->options, request->matrix->n);
    uint64_t row_bytes =
        numbers * JSON_NUMBER_BYTES + (uint64_t)request->options.top_k * INDEX_BYTES + 2 * ROW_BYTES;
    return request->rows * row_bytes + 2 * KEY_BYTES;
}

void json_rows_write(struct text *text, const struct request *request, const struct tensor *c,
                     const struct tensor *indices) {
    text_add(text, ",\"c\":");
    write_rows(text, request, c, request->c_row_bytes, write_number);
    if (request->options.top_k != 0) {
        text_add(text, ",\"indices\":");
        write_rows(text, request, indices, request->indices_row_bytes, write_index);
    }
}

#include "daemon/core/request.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { NAMES_LISTED = 24, NAMES_BYTES = NAMES_LISTED * (MATRIX_NAME_MAX + 2) + 32 };

struct matrix *request_choose_matrix(const struct gemm_call *call, const struct catalog *catalog) {
    return call->matrix != NULL ? catalog_find(catalog, call->matrix) : catalog->fallback;
}

static void list_names(struct matrix *const *entries, size_t count, char names[NAMES_BYTES]) {
    size_t used = 0;
    for (size_t i = 0; i < count && i < NAMES_LISTED; i++)
        used +=
            (size_t)snprintf(names + used, NAMES_BYTES - used, "%s%s", i > 0 ? ", " : "", entries[i]->name);
    if (count > NAMES_LISTED)
        (void)snprintf(names + used, NAMES_BYTES - used, " and %zu more", count - NAMES_LISTED);
}

struct matrix *request_find_table(const char *name, const struct catalog *catalog, struct error *error) {
    struct matrix *table = catalog_find_table(catalog, name);
    if (table != NULL)
        return table;
    char names[NAMES_BYTES] = "none";
    list_names(catalog->tables, catalog->table_count, names);
    error_set(error, STATUS_UNKNOWN_MATRIX, "no table is named \"%.128s\"%s; the tables are: %s", name,
              catalog_find(catalog, name) != NULL ? ", which is a matrix" : "", names);
    return NULL;
}

static bool refuse_matrix(const char *name, const struct catalog *catalog, struct error *error) {
    char names[NAMES_BYTES] = "none";
    list_names(catalog->matrices, catalog->count, names);
    if (name != NULL && catalog_find_table(catalog, name) != NULL)
        return error_set(error, STATUS_UNKNOWN_MATRIX, "\"%s\" is a table, not a matrix; use search", name);
    if (name != NULL)
        return error_set(error, STATUS_UNKNOWN_MATRIX, "no matrix is named \"%.128s\"; the daemon serves %s",
                         name, names);
    return error_set(error, STATUS_UNKNOWN_MATRIX,
                     "the request names no matrix and no default_matrix is set; the daemon serves %s", names);
}

static bool check_identity(const struct gemm_call *call, const struct matrix *matrix, struct error *error) {
    if (call->has_version && call->version != matrix->version)
        return error_set(error, STATUS_VERSION_MISMATCH,
                         "matrix \"%s\" has version %016" PRIx64 ", not %016" PRIx64, matrix->name,
                         matrix->version, call->version);
    if (call->label == NULL || strcmp(call->label, matrix->label) == 0)
        return true;
    if (matrix->label[0] == '\0')
        return error_set(error, STATUS_VERSION_MISMATCH,
                         "matrix \"%s\" has no label, and the request wants \"%.256s\"", matrix->name,
                         call->label);
    return error_set(error, STATUS_VERSION_MISMATCH, "matrix \"%s\" has label \"%s\", not \"%.256s\"",
                     matrix->name, matrix->label, call->label);
}

static bool check_input(const struct gemm_call *call, const struct matrix *matrix, struct error *error) {
    if (call->columns != matrix->k)
        return error_set(error, STATUS_SHAPE_MISMATCH, "A must have K=%" PRIu32 " columns, got %" PRIu64,
                         matrix->k, call->columns);
    if (!dtype_goes_with(call->dtype, matrix->dtype))
        return error_set(error, STATUS_DTYPE_MISMATCH, "A must be %s or f32 for matrix \"%s\", got %s",
                         dtype_name(matrix->dtype), matrix->name, dtype_name(call->dtype));
    return true;
}

static bool check_output(const struct gemm_call *call, const struct matrix *matrix, struct error *error) {
    if ((unsigned)call->reduce >= REDUCE_COUNT)
        return error_set(error, STATUS_BAD_REQUEST,
                         "reduce must be sum, min, max, nanmin, nanmax or logsumexp, got number %u",
                         (unsigned)call->reduce);
    if (call->top_k != 0 && call->reduce != REDUCE_NONE)
        return error_set(error, STATUS_BAD_REQUEST, "top_k and reduce exclude each other; give one of them");
    uint32_t most = matrix->n < TOP_K_MAX ? matrix->n : TOP_K_MAX;
    if (call->top_k > most)
        return error_set(error, STATUS_BAD_REQUEST,
                         "top_k must be from 1 to %" PRIu32 " for matrix \"%s\", got %" PRIu64, most,
                         matrix->name, call->top_k);
    if (call->out_dtype == DTYPE_NONE || call->out_dtype == DTYPE_F32)
        return true;
    if (call->top_k != 0 || call->reduce != REDUCE_NONE)
        return error_set(error, STATUS_DTYPE_MISMATCH, "%s returns f32, but out_dtype is %s; leave it out",
                         call->top_k != 0 ? "top_k" : "reduce", dtype_name(call->out_dtype));
    return dtype_goes_with(call->out_dtype, matrix->dtype) ||
           error_set(error, STATUS_DTYPE_MISMATCH, "out_dtype must be %s or f32 for matrix \"%s\", got %s",
                     dtype_name(matrix->dtype), matrix->name, dtype_name(call->out_dtype));
}

static bool check_size(const char *what, uint64_t rows, uint64_t row_bytes, uint64_t tensor_bytes,
                       struct error *error) {
    uint64_t bytes;
    if (!__builtin_mul_overflow(rows, row_bytes, &bytes) && bytes <= tensor_bytes)
        return true;
    return error_set(error, STATUS_TOO_LARGE,
                     "%s has %" PRIu64 " rows of %" PRIu64 " bytes, over the limit of %" PRIu64
                     " bytes (limits.tensor_bytes); send at most %" PRIu64 " rows at a time",
                     what, rows, row_bytes, tensor_bytes, tensor_bytes / row_bytes);
}

bool request_validate(const struct gemm_call *call, const struct catalog *catalog, uint64_t tensor_bytes,
                      struct request *request, struct error *error) {
    struct matrix *matrix = request_choose_matrix(call, catalog);
    if (matrix == NULL)
        return refuse_matrix(call->matrix, catalog, error);
    if (!check_identity(call, matrix, error) || !check_input(call, matrix, error) ||
        !check_output(call, matrix, error))
        return false;

    struct product_options options = {.a_dtype = call->dtype,
                                      .out_dtype = DTYPE_F32,
                                      .reduce = call->reduce,
                                      .top_k = (uint32_t)call->top_k};
    if (product_is_dense(&options))
        options.out_dtype = call->out_dtype != DTYPE_NONE ? call->out_dtype : call->dtype;
    size_t a_bytes = matrix->k * dtype_bytes(options.a_dtype);
    size_t c_bytes = product_columns(&options, matrix->n) * dtype_bytes(options.out_dtype);
    size_t indices_bytes = options.top_k * sizeof(int32_t);
    if (!check_size("A", call->rows, a_bytes, tensor_bytes, error) ||
        !check_size("the result", call->rows, c_bytes + indices_bytes, tensor_bytes, error))
        return false;

    matrix_retain(matrix);
    request->matrix = matrix;
    request->options = options;
    request->rows = call->rows;
    request->a_row_bytes = a_bytes;
    request->c_row_bytes = c_bytes;
    request->indices_row_bytes = indices_bytes;
    request->timeout_us = call->timeout_us;
    return true;
}

bool request_validate_search(const struct gemm_call *call, const struct catalog *catalog,
                             uint64_t tensor_bytes, struct request *request, struct error *error) {
    struct matrix *table = request_find_table(call->matrix != NULL ? call->matrix : "", catalog, error);
    if (table == NULL)
        return false;
    if (call->columns != table->k)
        return error_set(error, STATUS_SHAPE_MISMATCH,
                         "table \"%s\" has dim=%" PRIu32 ", and the queries have %" PRIu64 " values each",
                         table->name, table->k, call->columns);
    if (call->dtype == DTYPE_NONE || call->dtype > DTYPE_F32)
        return error_set(error, STATUS_DTYPE_MISMATCH, "queries must be f16, bf16 or f32");
    if (call->top_k < 1 || call->top_k > SEARCH_K_MAX)
        return error_set(error, STATUS_BAD_REQUEST, "k must be from 1 to %d, got %" PRIu64, SEARCH_K_MAX,
                         call->top_k);
    size_t query_bytes = table->k * dtype_bytes(call->dtype);
    if (!check_size("the list of queries", call->rows, query_bytes, tensor_bytes, error) ||
        !check_size("the result", call->rows, call->top_k * (sizeof(int64_t) + sizeof(float)), tensor_bytes,
                    error))
        return false;

    matrix_retain(table);
    request->matrix = table;
    request->options = (struct product_options){
        .a_dtype = call->dtype, .out_dtype = DTYPE_F32, .top_k = (uint32_t)call->top_k};
    request->rows = call->rows;
    request->a_row_bytes = query_bytes;
    request->c_row_bytes = call->top_k * sizeof(int64_t);
    request->indices_row_bytes = call->top_k * sizeof(float);
    request->timeout_us = call->timeout_us;
    request->write = NULL;
    return true;
}

void request_count_refusal(const struct gemm_call *call, const struct catalog *catalog, enum status status) {
    const struct matrix *matrix = call != NULL ? request_choose_matrix(call, catalog) : NULL;
    if (matrix == NULL && call != NULL && call->matrix != NULL)
        matrix = catalog_find_table(catalog, call->matrix);
    stats_count_refusal(matrix != NULL ? matrix->model->stats : stats_entry(catalog->stats, NULL), status);
}

void request_explain(const struct request *request, struct error *error) {
    switch (request->status) {
    case STATUS_TIMEOUT:
        error_set(error, STATUS_TIMEOUT,
                  "no work had begun after timeout_us=%" PRIu64 "; try again, or allow more time",
                  request->timeout_us);
        break;
    case STATUS_BAD_REQUEST:
        error_set(error, STATUS_BAD_REQUEST,
                  "query %" PRIu64 " holds NaN or infinity, or is so large that a score could overflow",
                  request->bad_row);
        break;
    case STATUS_DEVICE_FAILED:
        error_set(error, STATUS_DEVICE_FAILED, "the device failed; try again once the daemon has restarted");
        break;
    default:
        error_set(error, request->status,
                  "the request was dropped because its connection is closing or the daemon is stopping");
    }
}

/* A search, which from its acceptance on goes the way of a product. */
#include <stdlib.h>

#include "daemon/front/ops/gemm.h"
#include "daemon/front/ops/table.h"
#include "daemon/table/search.h"
#include "daemon/table/table.h"

#define JSON_FIELDS "queries k timeout_us " SEARCH_FILTER_FIELDS

enum { ID_TEXT_BYTES = 20 }; /* with its comma */

struct search {
    struct gemm gemm;
    struct matrix *table; /* held from the header on, since the filter is made for it */
    float *queries;       /* if they came in JSON */
};

/* Decoding may be on any thread, so it has a view of its own. */
static bool hold_table(struct exchange *exchange, struct error *error) {
    struct search *search = exchange->task;
    struct service *service = exchange->session->service;
    if (service->status == HEALTH_STARTING)
        return error_set(error, STATUS_UNAVAILABLE, "the daemon is starting; try again shortly");
    struct registry_view view = {.registry = service->registry};
    search->table = request_find_table(exchange->frame.matrix, registry_view_catalog(&view), error);
    if (search->table != NULL)
        matrix_retain(search->table);
    registry_view_close(&view);
    search->gemm.request.matrix = search->table;
    return search->table != NULL;
}

static bool decode_queries(struct exchange *exchange, const json_t *queries, struct error *error) {
    struct search *search = exchange->task;
    const struct definition *definition = &table_of(search->table)->copy.definition;
    size_t rows = json_array_size(queries), dim = definition->dim, whole = 0;
    if (!json_is_array(queries))
        return arguments_refuse("queries", "a list of vectors", queries, error);
    while (whole < rows && json_array_size(json_array_get(queries, whole)) == dim)
        whole++; /* so that the memory taken is no more than the text's */
    if ((search->queries = malloc((whole + 1) * dim * sizeof(float))) == NULL)
        return budget_host_exhausted(error);
    exchange->decoded_bytes += whole * dim * sizeof(float);
    for (size_t row = 0; row < rows; row++) {
        if (!table_vector_from_json(json_array_get(queries, row), search->queries + row * dim, dim,
                                    definition->metric == METRIC_COSINE, error))
            return error_prefix(error, "query %zu: ", row);
    }
    exchange->frame.shape[0] = rows;
    exchange->frame.shape[1] = dim;
    exchange->frame.dtype = DTYPE_F32;
    return true;
}

static bool decode_search(struct exchange *exchange, const json_t *header, struct error *error) {
    struct request *request = &((struct search *)exchange->task)->gemm.request;
    struct frame *frame = &exchange->frame;
    const json_t *queries = json_object_get(header, "queries");
    int64_t k = 0, timeout_us = 0;
    frame->given |= 1U << FIELD_MATRIX; /* its errors count under the table's name */
    if (!arguments_require(header, "k", error) ||
        !arguments_integer(header, "k", 1, SEARCH_K_MAX, &k, error) ||
        !arguments_integer(header, "timeout_us", 0, INT64_MAX, &timeout_us, error) ||
        !hold_table(exchange, error) || (queries != NULL && !decode_queries(exchange, queries, error)) ||
        !search_set_filter(request, header, error))
        return false;
    frame->top_k = (uint64_t)k;
    frame->timeout_us = (uint64_t)timeout_us;
    exchange->decoded_bytes += search_filter_bytes(request);
    return true;
}

static bool decode(struct exchange *exchange, const json_t *header, struct error *error) {
    const struct frame *frame = &exchange->frame;
    if (!arguments_check_names(header, "search", "table shape dtype in out " JSON_FIELDS, error))
        return false;
    bool is_binary = frame->bytes != 0 || frame_has(frame, FIELD_IN) || frame_has(frame, FIELD_SHAPE) ||
                     frame_has(frame, FIELD_DTYPE);
    if (is_binary == (json_object_get(header, "queries") != NULL))
        return error_set(
            error, STATUS_BAD_REQUEST,
            "search needs either \"queries\", or \"shape\" and \"dtype\" with \"bytes\" or \"in\"");
    return (!is_binary || frame_check_source(frame, error)) && decode_search(exchange, header, error);
}

static bool decode_http(struct exchange *exchange, const json_t *body, struct error *error) {
    return arguments_check_names(body, "search", JSON_FIELDS, error) &&
           arguments_require(body, "queries", error) && decode_search(exchange, body, error);
}

static bool answers_in_json(const struct exchange *exchange) {
    return ((struct search *)exchange->task)->queries != NULL && !frame_has(&exchange->frame, FIELD_OUT);
}

static bool prepare(struct exchange *exchange, struct error *error) {
    struct search *search = exchange->task;
    struct request *request = &search->gemm.request;
    struct service *service = exchange->session->service;
    const struct catalog *catalog = exchange_catalog(exchange);
    const struct frame *frame = &exchange->frame;
    struct gemm_call call = {.matrix = frame->matrix,
                             .rows = frame->shape[0],
                             .columns = frame->shape[1],
                             .dtype = frame->dtype,
                             .top_k = frame->top_k,
                             .timeout_us = frame->timeout_us};
    if (catalog_find_table(catalog, frame->matrix) != search->table)
        return error_set(error, STATUS_UNKNOWN_MATRIX, "table \"%s\" has just been dropped", frame->matrix);
    if (!request_validate_search(&call, catalog, service->options->limits.tensor_bytes, request, error))
        return false;
    matrix_release(request->matrix); /* `search->table` holds it */
    gemm_describe_tensors(exchange);
    if (answers_in_json(exchange))
        exchange->reply_bytes =
            request->rows * (frame->top_k * (ID_TEXT_BYTES + TEXT_NUMBER_BYTES) + 2 * sizeof "[]");
    else
        exchange->sends_results = !frame_has(frame, FIELD_OUT);
    return true;
}

static bool run(struct exchange *exchange, struct error *error) {
    const struct search *search = exchange->task;
    if (search->queries != NULL)
        tensor_write(&exchange->memory.body, 0, search->queries, exchange->memory.body.bytes);
    return gemm_run(exchange, error);
}

static void add_rows(struct exchange *exchange, bool of_ids) {
    const struct request *request = &((struct search *)exchange->task)->gemm.request;
    struct text *text = &exchange->reply;
    text_add(text, of_ids ? "\"ids\":[" : ",\"scores\":[");
    for (uint64_t row = 0; row < request->rows; row++) {
        const int64_t *ids = tensor_span(&exchange->memory.results[0], row * request->c_row_bytes).iov_base;
        const float *scores =
            tensor_span(&exchange->memory.results[1], row * request->indices_row_bytes).iov_base;
        for (uint32_t i = 0; i < request->options.top_k; i++) {
            text_add(text, i > 0 ? "," : row > 0 ? ",[" : "[");
            if (!of_ids)
                text_add_number(text, scores[i]);
            else if (ids[i] >= 0)
                text_add_count(text, (uint64_t)ids[i]);
            else
                text_add(text, "-1");
        }
        text_add(text, "]");
    }
    text_add(text, "]");
}

static void write_reply(struct exchange *exchange) {
    const struct request *request = &((struct search *)exchange->task)->gemm.request;
    struct text *text = &exchange->reply;
    text_shape_field(text, request->rows, request->options.top_k);
    text_string_field(text, "dtype", dtype_name(DTYPE_F32));
    if (answers_in_json(exchange)) {
        text_add(text, ",");
        add_rows(exchange, true);
        add_rows(exchange, false);
    } else if (exchange->sends_results) {
        text_count_field(text, "bytes", request->rows * (request->c_row_bytes + request->indices_row_bytes));
    }
}

static void write_body(struct exchange *exchange) {
    text_add(&exchange->reply, "{");
    add_rows(exchange, true);
    add_rows(exchange, false);
    text_add(&exchange->reply, "}");
}

static void release(struct exchange *exchange) {
    struct search *search = exchange->task;
    search_free_filter(&search->gemm.request);
    gemm_release(exchange);
    if (search->table != NULL)
        matrix_release(search->table);
    free(search->queries);
}

#define STEPS                                                                                                \
    .task_bytes = sizeof(struct search), .prepare = prepare, .run = run, .release = release, .on_device = true

const struct operation op_search = {STEPS, .decode = decode, .write = write_reply};
const struct operation http_search = {STEPS, .decode = decode_http, .write = write_body};

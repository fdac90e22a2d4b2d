/* A KServe v2 inference: a product, and the body of its response. */
#include <inttypes.h>
#include <string.h>

#include "daemon/front/http/request.h"
#include "daemon/front/kserve/body.h"
#include "daemon/front/kserve/models.h"

enum { CLASS_BYTES = TEXT_NUMBER_BYTES + 16 }; /* "value:index", with its quotes and comma or its length */

static uint32_t columns_of(const struct request *request) {
    return product_columns(&request->options, request->matrix->n);
}

static bool prepare(struct exchange *exchange, struct error *error) {
    const struct inference *inference = exchange->task;
    const struct request *request = &inference->gemm.request;
    const struct matrix *matrix = catalog_find(exchange_catalog(exchange), exchange->frame.matrix);
    exchange->frame.top_k =
        matrix != NULL ? least(inference->class_count, matrix->n) : 0; /* as Triton does */
    if (!gemm_prepare(exchange, error))
        return false;
    size_t value_bytes = inference->gemm.wide_result ? sizeof(double) : 0;
    if (inference->class_count != 0 || !inference->binary_output)
        value_bytes = inference->class_count != 0 ? CLASS_BYTES : TEXT_NUMBER_BYTES;
    exchange->reply_bytes = request->rows * columns_of(request) * value_bytes;
    exchange->sends_results = value_bytes == 0;
    return true;
}

/* Adds "VALUE:INDEX", as a JSON string or after its length. */
static void add_class(struct text *text, const struct inference *inference, uint64_t row, uint32_t column) {
    struct text number;
    text_init(&number);
    text_add_number(&number, gemm_result(&inference->gemm, row, column));
    int quoted = number.data[0] == '"';
    char class[CLASS_BYTES];
    uint32_t bytes = (uint32_t)snprintf(class, sizeof class, "%.*s:%" PRId32, (int)number.bytes - 2 * quoted,
                                        number.data + quoted, gemm_index(&inference->gemm, row, column));
    if (inference->binary_output) {
        text_add_bytes(text, (const char *)&bytes, sizeof bytes);
        text_add(text, class);
    } else {
        text_add_string(text, class);
    }
}

static void add_values(struct text *text, const struct inference *inference) {
    const struct request *request = &inference->gemm.request;
    for (uint64_t row = 0; row < request->rows; row++) {
        for (uint32_t column = 0; column < columns_of(request); column++) {
            text_add_bytes(text, ",", !inference->binary_output && row + column > 0);
            double value = gemm_result(&inference->gemm, row, column);
            if (inference->class_count != 0)
                add_class(text, inference, row, column);
            else if (inference->binary_output)
                text_add_bytes(text, (const char *)&value, sizeof value);
            else
                text_add_number(text, value);
        }
    }
}

/* The JSON, left open inside its one output. */
static void add_head(struct exchange *exchange) {
    const struct inference *inference = exchange->task;
    const struct request *request = &inference->gemm.request;
    struct text *text = &exchange->reply;
    char version[VERSION_DIGITS + 1];
    text_add(text, "{\"model_name\":");
    text_add_string(text, request->matrix->name);
    text_string_field(text, "model_version", MODEL_VERSION);
    if (exchange->frame.id.kind == ID_TEXT)
        text_string_field(text, "id", exchange->frame.id.text);
    text_add(text, ",\"parameters\":{\"version\":");
    text_add_string(text, version_format(request->matrix->version, version));
    if (request->matrix->label[0] != '\0')
        text_string_field(text, "label", request->matrix->label);
    text_add(text, "},\"outputs\":[{\"name\":\"C\"");
    enum dtype dtype = inference->gemm.wide_result ? DTYPE_NONE : request->options.out_dtype;
    text_string_field(text, "datatype", inference->class_count != 0 ? "BYTES" : kserve_datatype(dtype));
    text_shape_field(text, request->rows, columns_of(request));
}

/* The JSON gives the size of the binary data, so that is written first. */
static void write_binary(struct exchange *exchange) {
    const struct inference *inference = exchange->task;
    struct text *text = &exchange->reply;
    struct text values;
    text_init(&values);
    if (exchange->reply_bytes > 0) {
        values.incomplete = !text_resize(&values, exchange->reply_bytes + sizeof values.short_data);
        add_values(&values, inference);
        if (text_heap_bytes(&values) > 0)
            exchange->attachment = (struct iovec){values.data, values.bytes};
    }
    text->incomplete |= values.incomplete;
    text_add(text, ",\"parameters\":{\"binary_data_size\":");
    text_add_count(text, exchange->sends_results ? exchange->memory.results[0].bytes : values.bytes);
    text_add(text, "}}]}");

    char length[24];
    (void)snprintf(length, sizeof length, "%zu", text->bytes);
    http_request_of(exchange)->content_type = "application/octet-stream";
    http_set_header(http_request_of(exchange), HTTP_JSON_LENGTH, length);
}

static void write_reply(struct exchange *exchange) {
    const struct inference *inference = exchange->task;
    add_head(exchange);
    if (inference->binary_output) {
        write_binary(exchange);
        return;
    }
    text_add(&exchange->reply, ",\"data\":[");
    add_values(&exchange->reply, inference);
    text_add(&exchange->reply, "]}]}");
}

const struct operation kserve_infer = {.task_bytes = sizeof(struct inference),
                                       .decode = kserve_body_decode,
                                       .prepare = prepare,
                                       .run = gemm_run,
                                       .write = write_reply,
                                       .release = gemm_release,
                                       .on_device = true};

#include "daemon/front/kserve/body.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/front/json/document.h"
#include "daemon/front/json/json_number.h"

#define REFUSE(...) error_set(error, STATUS_BAD_REQUEST, __VA_ARGS__)

const char *kserve_datatype(enum dtype dtype) {
    static const char *const names[] = {[DTYPE_F16] = "FP16", [DTYPE_BF16] = "BF16", [DTYPE_F32] = "FP32"};
    return names[dtype];
}

static bool is_listed(const char *word, const char *list) {
    for (size_t length = 0; *list != '\0'; list += length + strspn(list + length, ", ")) {
        length = strcspn(list, ",");
        if (strncmp(word, list, length) == 0 && word[length] == '\0')
            return true;
    }
    return false;
}

/* An absent object passes. A typo must never change a result silently, so an unknown field does not. */
static bool check_object(const json_t *object, const char *what, const char *fields, struct error *error) {
    if (object != NULL && !json_is_object(object))
        return REFUSE("%s must be an object", what);
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach((json_t *)object, key, value) {
        if (!is_listed(key, fields))
            return REFUSE("unknown field \"%.100s\" in %s; the fields are %s", key, what, fields);
    }
    return true;
}

/* These three leave the result alone if `json` is absent. */
static bool read_count(const json_t *json, const char *what, uint64_t *count, struct error *error) {
    if (json == NULL)
        return true;
    double value = json_number_value(json);
    if (!json_is_number(json) || value < 0 || value > 0x1p63 || value != floor(value))
        return REFUSE("%s must be a whole number from 0 to 2^63", what);
    *count = json_is_integer(json) ? (uint64_t)json_integer_value(json) : (uint64_t)value;
    return true;
}

static bool read_flag(const json_t *json, const char *what, bool *flag, struct error *error) {
    if (json == NULL)
        return true;
    *flag = json_is_true(json);
    return json_is_boolean(json) || REFUSE("%s must be true or false", what);
}

static bool read_text(const json_t *json, const char *what, char *text, size_t capacity,
                      struct error *error) {
    if (json == NULL)
        return true;
    if (!json_is_string(json) || json_string_length(json) >= capacity)
        return REFUSE("%s must be a string of up to %zu bytes", what, capacity - 1);
    memcpy(text, json_string_value(json), json_string_length(json) + 1);
    return true;
}

static bool is_text(const json_t *json, const char *text) {
    return json_is_string(json) && strcmp(json_string_value(json), text) == 0;
}

static const char *describe(const json_t *json) {
    return json_is_string(json) ? json_string_value(json) : "no string";
}

static bool read_datatype(const json_t *json, const char *what, enum dtype *dtype, struct error *error) {
    for (*dtype = DTYPE_F16; *dtype <= DTYPE_F32; (*dtype)++)
        if (is_text(json, kserve_datatype(*dtype)))
            return true;
    return error_set(error, STATUS_DTYPE_MISMATCH, "%s must be FP16, BF16 or FP32, got %.40s", what,
                     describe(json));
}

static bool read_version(const json_t *json, struct gemm_call *call, struct error *error) {
    call->has_version = json != NULL;
    if (json == NULL)
        return true;
    if (!json_is_string(json) || !version_parse(json_string_value(json), &call->version))
        return REFUSE("the parameter version must be 16 hex digits, as in a reply, got %.40s",
                      describe(json));
    return true;
}

static bool read_parameters(struct kserve_body *body, const json_t *all, struct error *error) {
    struct gemm_call *call = &body->call;
    if (!check_object(all, "the request's parameters",
                      "timeout, priority, binary_data_output, out_datatype, reduce, version, label", error))
        return false;
    const json_t *reduce = json_object_get(all, "reduce");
    if (reduce != NULL && !reduce_parse(describe(reduce), &call->reduce))
        return REFUSE("the parameter reduce must be sum, min, max, nanmin, nanmax or logsumexp, got %.40s",
                      describe(reduce));
    const json_t *out = json_object_get(all, "out_datatype");
    const json_t *label = json_object_get(all, "label");
    call->label = label != NULL ? body->label : NULL;
    uint64_t priority = 0; /* Triton's clients may send one; here connections take turns instead */
    return (out == NULL || read_datatype(out, "the parameter out_datatype", &call->out_dtype, error)) &&
           read_text(label, "the parameter label", body->label, sizeof body->label, error) &&
           read_version(json_object_get(all, "version"), call, error) &&
           read_count(json_object_get(all, "timeout"), "the parameter timeout", &call->timeout_us, error) &&
           read_count(json_object_get(all, "priority"), "the parameter priority", &priority, error) &&
           read_flag(json_object_get(all, "binary_data_output"), "the parameter binary_data_output",
                     &body->binary_output, error);
}

static bool read_outputs(struct kserve_body *body, const json_t *outputs, struct error *error) {
    if (outputs == NULL || (json_is_array(outputs) && json_array_size(outputs) == 0))
        return true;
    if (json_array_size(outputs) != 1)
        return REFUSE("outputs must be a list of one output, named C");
    const json_t *output = json_array_get(outputs, 0);
    const json_t *parameters = json_object_get(output, "parameters");
    if (!check_object(output, "the output", "name, parameters", error) ||
        !check_object(parameters, "the output's parameters", "binary_data, classification", error))
        return false;
    if (!is_text(json_object_get(output, "name"), "C"))
        return REFUSE("the output's name must be C, got %.100s", describe(json_object_get(output, "name")));
    return read_flag(json_object_get(parameters, "binary_data"), "binary_data", &body->binary_output,
                     error) &&
           read_count(json_object_get(parameters, "classification"), "classification", &body->call.top_k,
                      error);
}

static bool read_shape(struct gemm_call *call, const json_t *shape, struct error *error) {
    if (json_array_size(shape) != 2)
        return error_set(error, STATUS_SHAPE_MISMATCH,
                         "the input's shape must be [M,K], got %zu dimensions; one row is [1,K]",
                         json_array_size(shape));
    if (!read_count(json_array_get(shape, 0), "M, in the input's shape,", &call->rows, error) ||
        !read_count(json_array_get(shape, 1), "K, in the input's shape,", &call->columns, error))
        return false;
    uint64_t count = 0;
    if (__builtin_mul_overflow(call->rows, call->columns, &count) || count > UINT64_MAX / 8)
        return error_set(error, STATUS_TOO_LARGE,
                         "a shape of [%" PRIu64 ",%" PRIu64 "] is over limits.tensor_bytes", call->rows,
                         call->columns);
    return true;
}

/* `data` is flat, or a list of rows. Its real size is checked before the declared one costs any memory. */
static bool check_data(const struct gemm_call *call, const json_t *data, bool nested, struct error *error) {
    uint64_t wanted = nested ? call->rows : call->rows * call->columns;
    if (!json_is_array(data) || json_array_size(data) != wanted)
        return REFUSE("for the shape [%" PRIu64 ",%" PRIu64 "], data must list %" PRIu64 " %s, got %zu",
                      call->rows, call->columns, wanted, nested ? "rows" : "numbers", json_array_size(data));
    for (size_t row = 0; nested && row < call->rows; row++)
        if (json_array_size(json_array_get(data, row)) != call->columns)
            return REFUSE("row %zu of data must list %" PRIu64 " numbers, got %zu", row, call->columns,
                          json_array_size(json_array_get(data, row)));
    return true;
}

static bool read_data(struct kserve_body *body, const json_t *data, struct error *error) {
    struct gemm_call *call = &body->call;
    bool nested = json_is_array(json_array_get(data, 0));
    call->dtype = DTYPE_F32;
    if (!check_data(call, data, nested, error))
        return false;
    size_t count = call->rows * call->columns;
    if (count == 0)
        return true;
    if (!budget_take(body->budget, BUDGET_BUFFERS, count * sizeof(float), error))
        return false;
    body->values_bytes = count * sizeof(float);
    body->values = malloc(body->values_bytes);
    if (body->values == NULL)
        return budget_host_exhausted(error);
    for (size_t i = 0; i < count; i++) {
        const json_t *list = nested ? json_array_get(data, i / call->columns) : data;
        if (!json_number_read(json_array_get(list, nested ? i % call->columns : i), &body->values[i], error))
            return error_prefix(error, "A[%zu,%zu]: ", i / call->columns, i % call->columns);
    }
    return true;
}

static bool read_binary_size(struct kserve_body *body, const json_t *size, struct error *error) {
    const struct gemm_call *call = &body->call;
    if (!read_count(size, "binary_data_size", &body->binary_bytes, error))
        return false;
    uint64_t wanted = call->rows * call->columns * dtype_bytes(call->dtype);
    return body->binary_bytes == wanted ||
           REFUSE("binary_data_size must be %" PRIu64 " for [%" PRIu64 ",%" PRIu64 "] of %s, got %" PRIu64,
                  wanted, call->rows, call->columns, kserve_datatype(call->dtype), body->binary_bytes);
}

static bool read_inputs(struct kserve_body *body, const json_t *inputs, struct error *error) {
    if (json_array_size(inputs) != 1)
        return REFUSE("inputs must be a list of one tensor, named A; got %zu", json_array_size(inputs));
    const json_t *input = json_array_get(inputs, 0);
    const json_t *parameters = json_object_get(input, "parameters");
    if (!check_object(input, "the input", "name, shape, datatype, parameters, data", error) ||
        !check_object(parameters, "the input's parameters", "binary_data_size", error))
        return false;
    if (!is_text(json_object_get(input, "name"), "A"))
        return REFUSE("the input's name must be A, got %.100s", describe(json_object_get(input, "name")));
    if (!read_shape(&body->call, json_object_get(input, "shape"), error) ||
        !read_datatype(json_object_get(input, "datatype"), "the input's datatype", &body->named_dtype, error))
        return false;
    body->call.dtype = body->named_dtype;
    const json_t *data = json_object_get(input, "data");
    const json_t *size = json_object_get(parameters, "binary_data_size");
    if ((data == NULL) == (size == NULL))
        return REFUSE("the input must have either data or parameters.binary_data_size, got %s",
                      data == NULL ? "neither" : "both");
    return data != NULL ? read_data(body, data, error) : read_binary_size(body, size, error);
}

static bool read_request(struct kserve_body *body, const json_t *root, struct error *error) {
    const json_t *id = json_object_get(root, "id");
    body->has_id = id != NULL;
    return check_object(root, "the request", "id, parameters, inputs, outputs", error) &&
           read_text(id, "id", body->id, sizeof body->id, error) &&
           read_parameters(body, json_object_get(root, "parameters"), error) &&
           read_outputs(body, json_object_get(root, "outputs"), error) &&
           read_inputs(body, json_object_get(root, "inputs"), error);
}

bool kserve_body_parse(struct kserve_body *body, const char *text, size_t bytes, struct budget *budget,
                       struct error *error) {
    *body = (struct kserve_body){.budget = budget};
    struct document document;
    bool parsed = document_parse(&document, text, bytes, budget, error);
    if (!parsed && error->status == STATUS_BAD_FRAME) {
        error->status = STATUS_BAD_REQUEST;
        (void)error_prefix(error, "the body must be JSON, up to any Inference-Header-Content-Length: ");
    }
    bool read = parsed && read_request(body, document.root, error);
    document_release(&document);
    return read;
}

void kserve_body_release(struct kserve_body *body) {
    free(body->values);
    if (body->values_bytes > 0)
        budget_give(body->budget, BUDGET_BUFFERS, body->values_bytes);
    body->values = NULL;
    body->values_bytes = 0;
}

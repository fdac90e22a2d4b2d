#include "daemon/front/kserve/body.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define REFUSE(...) error_set(error, STATUS_BAD_REQUEST, __VA_ARGS__)

const char *kserve_datatype(enum dtype dtype) {
    static const char *const names[] = {
        [DTYPE_NONE] = "FP64", [DTYPE_F16] = "FP16", [DTYPE_BF16] = "BF16", [DTYPE_F32] = "FP32"};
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

/* KServe's own client writes null for a field that it leaves out. */
static const json_t *field(const json_t *object, const char *name) {
    const json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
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

/* FP64 is not a type of the protocol, and gives DTYPE_NONE. */
static bool read_datatype(const json_t *json, const char *what, enum dtype *dtype, struct error *error) {
    for (*dtype = DTYPE_NONE; *dtype <= DTYPE_F32; (*dtype)++)
        if (is_text(json, kserve_datatype(*dtype)))
            return true;
    return error_set(error, STATUS_DTYPE_MISMATCH, "%s must be FP16, BF16, FP32 or FP64, got %.40s", what,
                     describe(json));
}

static bool read_parameters(struct exchange *exchange, const json_t *all, struct error *error) {
    struct inference *inference = exchange->task;
    struct frame *frame = &exchange->frame;
    if (!check_object(
            all, "the request's parameters",
            "timeout, priority, content_type, binary_data_output, out_datatype, reduce, version, label",
            error))
        return false;
    const json_t *reduce = field(all, "reduce"), *version = field(all, "version");
    if (reduce != NULL && !reduce_parse(describe(reduce), &frame->reduce))
        return REFUSE("the parameter reduce must be sum, min, max, nanmin, nanmax or logsumexp, got %.40s",
                      describe(reduce));
    if (version != NULL && !version_parse(describe(version), &(uint64_t){0}))
        return REFUSE("the parameter version must be 16 hex digits, as in a reply, got %.40s",
                      describe(version));
    const json_t *out = field(all, "out_datatype"), *label = field(all, "label");
    frame->given |= (uint32_t)(label != NULL) << FIELD_LABEL | (uint32_t)(version != NULL) << FIELD_VERSION |
                    (uint32_t)(out != NULL) << FIELD_OUT_DTYPE;
    uint64_t priority = 0; /* Triton's clients may send one; here connections take turns instead */
    return (out == NULL || read_datatype(out, "the parameter out_datatype", &frame->out_dtype, error)) &&
           read_text(label, "the parameter label", frame->label, MATRIX_LABEL_MAX + 1, error) &&
           read_text(version, "the parameter version", frame->version, sizeof frame->version, error) &&
           read_count(field(all, "timeout"), "the parameter timeout", &frame->timeout_us, error) &&
           read_count(field(all, "priority"), "the parameter priority", &priority, error) &&
           read_flag(field(all, "binary_data_output"), "the parameter binary_data_output",
                     &inference->binary_output, error);
}

static bool read_outputs(struct inference *inference, const json_t *outputs, struct error *error) {
    if (outputs == NULL || (json_is_array(outputs) && json_array_size(outputs) == 0))
        return true;
    if (json_array_size(outputs) != 1)
        return REFUSE("outputs must be a list of one output, named C");
    const json_t *output = json_array_get(outputs, 0);
    const json_t *parameters = field(output, "parameters");
    if (!check_object(output, "the output", "name, parameters", error) ||
        !check_object(parameters, "the output's parameters", "binary_data, classification, content_type",
                      error))
        return false;
    if (!is_text(field(output, "name"), "C"))
        return REFUSE("the output's name must be C, got %.100s", describe(field(output, "name")));
    return read_flag(field(parameters, "binary_data"), "binary_data", &inference->binary_output, error) &&
           read_count(field(parameters, "classification"), "classification", &inference->class_count, error);
}

static bool read_shape(struct frame *frame, const json_t *shape, struct error *error) {
    if (json_array_size(shape) != 2)
        return error_set(error, STATUS_SHAPE_MISMATCH,
                         "the input's shape must be [M,K], got %zu dimensions; one row is [1,K]",
                         json_array_size(shape));
    if (!read_count(json_array_get(shape, 0), "M, in the input's shape,", &frame->shape[0], error) ||
        !read_count(json_array_get(shape, 1), "K, in the input's shape,", &frame->shape[1], error))
        return false;
    uint64_t count = 0;
    if (__builtin_mul_overflow(frame->shape[0], frame->shape[1], &count) || count > UINT64_MAX / 8)
        return error_set(error, STATUS_TOO_LARGE,
                         "a shape of [%" PRIu64 ",%" PRIu64 "] is over limits.tensor_bytes", frame->shape[0],
                         frame->shape[1]);
    return true;
}

/* `data` is flat, or a list of rows. Its real size is checked before the declared one costs any memory. */
static bool check_data(const struct frame *frame, const json_t *data, bool nested, struct error *error) {
    uint64_t wanted = nested ? frame->shape[0] : frame->shape[0] * frame->shape[1];
    if (!json_is_array(data) || json_array_size(data) != wanted)
        return REFUSE("for the shape [%" PRIu64 ",%" PRIu64 "], data must list %" PRIu64 " %s, got %zu",
                      frame->shape[0], frame->shape[1], wanted, nested ? "rows" : "numbers",
                      json_array_size(data));
    for (size_t row = 0; nested && row < frame->shape[0]; row++)
        if (json_array_size(json_array_get(data, row)) != frame->shape[1])
            return REFUSE("row %zu of data must list %" PRIu64 " numbers, got %zu", row, frame->shape[1],
                          json_array_size(json_array_get(data, row)));
    return true;
}

static bool read_binary_size(struct exchange *exchange, const json_t *size, struct error *error) {
    struct frame *frame = &exchange->frame;
    if (!read_count(size, "binary_data_size", &frame->bytes, error))
        return false;
    bool is_f64 = frame->dtype == DTYPE_NONE;
    ((struct gemm *)exchange->task)->rows_form = is_f64 ? ROWS_F64_IN_BODY : ROWS_AS_STATED;
    uint64_t wanted =
        frame->shape[0] * frame->shape[1] * (is_f64 ? sizeof(double) : dtype_bytes(frame->dtype));
    return frame->bytes == wanted ||
           REFUSE("binary_data_size must be %" PRIu64 " for [%" PRIu64 ",%" PRIu64 "] of %s, got %" PRIu64,
                  wanted, frame->shape[0], frame->shape[1], kserve_datatype(frame->dtype), frame->bytes);
}

static bool read_inputs(struct exchange *exchange, const json_t *inputs, struct error *error) {
    if (json_array_size(inputs) != 1)
        return REFUSE("inputs must be a list of one tensor, named A; got %zu", json_array_size(inputs));
    const json_t *input = json_array_get(inputs, 0);
    const json_t *parameters = field(input, "parameters");
    if (!check_object(input, "the input", "name, shape, datatype, parameters, data", error) ||
        !check_object(parameters, "the input's parameters", "binary_data_size, content_type", error))
        return false;
    if (!is_text(field(input, "name"), "A"))
        return REFUSE("the input's name must be A, got %.100s", describe(field(input, "name")));
    if (!read_shape(&exchange->frame, field(input, "shape"), error) ||
        !read_datatype(field(input, "datatype"), "the input's datatype", &exchange->frame.dtype, error))
        return false;
    const json_t *data = field(input, "data");
    const json_t *size = field(parameters, "binary_data_size");
    if ((data == NULL) == (size == NULL))
        return REFUSE("the input must have either data or parameters.binary_data_size, got %s",
                      data == NULL ? "neither" : "both");
    if (size != NULL)
        return read_binary_size(exchange, size, error);
    bool nested = json_is_array(json_array_get(data, 0));
    return check_data(&exchange->frame, data, nested, error) &&
           gemm_decode_rows(exchange, data, nested, error);
}

static void choose_result_type(struct exchange *exchange) {
    struct inference *inference = exchange->task;
    struct frame *frame = &exchange->frame;
    bool names_type = frame_has(frame, FIELD_OUT_DTYPE);
    inference->gemm.wide_result = (names_type ? frame->out_dtype : frame->dtype) == DTYPE_NONE;
    if (inference->gemm.wide_result)
        frame->out_dtype = DTYPE_F32;
}

/* The path says which model is meant, so `model_name` and `model_version` add nothing. */
bool kserve_body_decode(struct exchange *exchange, const json_t *root, struct error *error) {
    struct frame *frame = &exchange->frame;
    const json_t *id = field(root, "id");
    frame->id.kind = id != NULL ? ID_TEXT : ID_NONE;
    frame->given |= 1U << FIELD_SHAPE;
    if (!check_object(root, "the request", "id, model_name, model_version, parameters, inputs, outputs",
                      error) ||
        !read_text(id, "id", frame->id.text, sizeof frame->id.text, error) ||
        !read_parameters(exchange, field(root, "parameters"), error) ||
        !read_outputs(exchange->task, field(root, "outputs"), error) ||
        !read_inputs(exchange, field(root, "inputs"), error))
        return false;
    choose_result_type(exchange);
    return true;
}

#include "daemon/front/kserve/response.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/front/json/json_number.h"
#include "daemon/front/kserve/models.h"
#include "proto/arithmetic.h"

enum {
    HEAD_BYTES = 4096,                    /* the JSON around the values, with every character escaped */
    CLASS_BYTES = JSON_NUMBER_BYTES + 16, /* "value:index", with its quotes and comma or its length */
    BLOCK_VALUES = 256,
};

static uint64_t count_values(const struct request *request) {
    return request->rows * product_columns(&request->options, request->matrix->n);
}

static bool is_classification(const struct kserve_result *result) {
    return result->request->options.top_k != 0;
}

uint64_t kserve_response_capacity(const struct kserve_result *result) {
    if (is_classification(result))
        return HEAD_BYTES + count_values(result->request) * CLASS_BYTES;
    return HEAD_BYTES + (result->body->binary_output ? 0 : count_values(result->request) * JSON_NUMBER_BYTES);
}

static size_t write_class(float value, int32_t index, bool binary, char *to) {
    char number[JSON_NUMBER_BYTES];
    int length = (int)json_number_write(value, number);
    int quoted = number[0] == '"';
    if (!binary)
        return (size_t)snprintf(to, CLASS_BYTES, "\"%.*s:%d\"", length - 2 * quoted, number + quoted, index);
    uint32_t bytes = (uint32_t)snprintf(to + sizeof bytes, CLASS_BYTES - sizeof bytes, "%.*s:%d",
                                        length - 2 * quoted, number + quoted, index);
    memcpy(to, &bytes, sizeof bytes);
    return sizeof bytes + bytes;
}

/* Returns the end of what it wrote. */
static char *write_values(const struct kserve_result *result, char *to) {
    enum dtype dtype = result->request->options.out_dtype;
    bool binary = result->body->binary_output;
    uint64_t total = count_values(result->request);
    for (uint64_t first = 0; first < total; first += BLOCK_VALUES) {
        size_t count = least(total - first, BLOCK_VALUES);
        unsigned char raw[BLOCK_VALUES * sizeof(float)];
        float values[BLOCK_VALUES];
        int32_t indices[BLOCK_VALUES];
        bool classes = is_classification(result);
        tensor_read(result->c, first * dtype_bytes(dtype), raw, count * dtype_bytes(dtype));
        dtype_widen(dtype, raw, values, count);
        if (classes)
            tensor_read(result->indices, first * sizeof(int32_t), indices, count * sizeof(int32_t));
        for (size_t i = 0; i < count; i++) {
            if (!binary && first + i > 0)
                *to++ = ',';
            to += classes ? write_class(values[i], indices[i], binary, to) : json_number_write(values[i], to);
        }
    }
    return to;
}

/* The JSON, left open inside its one output. Returns its length, or 0 if memory ran out. */
static size_t write_head(const struct kserve_result *result, char head[HEAD_BYTES]) {
    const struct request *request = result->request;
    const struct matrix *matrix = request->matrix;
    char version[VERSION_DIGITS + 1];
    version_format(matrix->version, version);
    json_t *json = json_pack(
        "{s:s, s:s, s:s*, s:{s:s, s:s*}, s:[{s:s, s:s, s:[I, I]}]}", "model_name", matrix->name,
        "model_version", MODEL_VERSION, "id", result->body->has_id ? result->body->id : NULL, "parameters",
        "version", version, "label", matrix->label[0] != '\0' ? matrix->label : NULL, "outputs", "name", "C",
        "datatype", is_classification(result) ? "BYTES" : kserve_datatype(request->options.out_dtype),
        "shape", (json_int_t)request->rows, (json_int_t)product_columns(&request->options, matrix->n));
    size_t length = json_dumpb(json, head, HEAD_BYTES, JSON_COMPACT);
    json_decref(json);
    return length > 0 ? length - strlen("}]}") : 0;
}

static void write_binary(const struct kserve_result *result, size_t head_bytes,
                         struct kserve_response *response) {
    /* The JSON gives the size of the classes, so they are written first and then moved up to it. */
    char *head = response->text;
    char *classes = head + HEAD_BYTES;
    response->c_follows = !is_classification(result);
    size_t classes_bytes = response->c_follows ? 0 : (size_t)(write_values(result, classes) - classes);
    response->json_bytes =
        head_bytes + (size_t)snprintf(head + head_bytes, HEAD_BYTES - head_bytes,
                                      ",\"parameters\":{\"binary_data_size\":%zu}}]}",
                                      response->c_follows ? result->c->bytes : classes_bytes);
    memmove(head + response->json_bytes, classes, classes_bytes);
    response->text_bytes = response->json_bytes + classes_bytes;
}

void kserve_response_write(const struct kserve_result *result, struct kserve_response *response) {
    *response = (struct kserve_response){.text = malloc(kserve_response_capacity(result))};
    size_t head_bytes = response->text != NULL ? write_head(result, response->text) : 0;
    if (head_bytes == 0) {
        free(response->text);
        response->text = NULL;
    } else if (result->body->binary_output) {
        write_binary(result, head_bytes, response);
    } else {
        char *end = stpcpy(write_values(result, stpcpy(response->text + head_bytes, ",\"data\":[")), "]}]}");
        response->text_bytes = response->json_bytes = (size_t)(end - response->text);
    }
}

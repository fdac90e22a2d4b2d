#include "proto/table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "proto/frame.h"
#include "proto/stored_tensor.h"
#include "proto/wide_row.h"

bool table_narrow_vector(const double *from, float *to, size_t dim, bool any_scale, struct error *error) {
    if (any_scale) {
        (void)wide_row_narrow(from, to, dim);
        return true;
    }
    for (size_t i = 0; i < dim; i++) {
        to[i] = (float)from[i];
        if (isinf(to[i]) && !isinf(from[i]))
            return error_set(error, STATUS_BAD_REQUEST, "%g is too large for f32; scale the vectors down",
                             from[i]);
    }
    struct rounding_loss loss;
    return !stored_tensor_row_is_ruined(&(struct stored_tensor){.element = ELEMENT_F64}, from, DTYPE_F32, to,
                                        dim, &loss) ||
           error_set(error, STATUS_BAD_REQUEST, "values of at most %g are too small for f32; scale them up",
                     loss.largest);
}

bool table_vector_from_json(const json_t *list, float *to, size_t dim, bool any_scale, struct error *error) {
    if (!json_is_array(list) || json_is_array(json_array_get(list, 0)))
        return error_set(error, STATUS_BAD_REQUEST, "a vector is a list of numbers, got %s",
                         json_is_array(list) ? "a list of lists" : frame_describe(list));
    if (json_array_size(list) != dim)
        return error_set(error, STATUS_SHAPE_MISMATCH, "the table has dim=%zu, and the vector has %zu values",
                         dim, json_array_size(list));
    double *wide = calloc(dim + 1, sizeof *wide);
    bool ok = wide != NULL || error_set(error, STATUS_OVERLOADED, "out of memory for a vector");
    for (size_t i = 0; wide != NULL && ok && i < dim; i++) {
        const json_t *value = json_array_get(list, i);
        wide[i] = json_number_value(value);
        ok = json_is_number(value) ||
             error_set(error, STATUS_BAD_REQUEST, "value %zu is %s, not a finite number", i,
                       frame_describe(value));
    }
    ok = wide != NULL && ok && table_narrow_vector(wide, to, dim, any_scale, error);
    free(wide);
    return ok;
}

bool table_float_from_json(const json_t *json, double *value) {
    const char *text = json_string_value(json);
    if (text == NULL) {
        *value = json_number_value(json);
        return json_is_number(json);
    }
    *value = text[0] == '-' ? -INFINITY : INFINITY;
    return strcmp(text + (text[0] == '-'), "Infinity") == 0;
}

json_t *table_float_to_json(double value) {
    return isinf(value) ? json_string(value > 0 ? "Infinity" : "-Infinity") : json_real(value);
}

static const char BASE64[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

json_t *table_payload_to_json(const void *payload, size_t bytes) {
    if (bytes == 0)
        return json_string("");
    json_t *json = memchr(payload, 0, bytes) == NULL ? json_stringn(payload, bytes) : NULL;
    size_t length = (bytes + 2) / 3 * 4;
    char *text = json == NULL ? malloc(length) : NULL;
    if (text == NULL)
        return json;
    const uint8_t *from = payload;
    for (size_t i = 0; i < length; i++) {
        size_t at = i * 6 / 8;
        unsigned pair = at < bytes ? (unsigned)from[at] << 8 | (at + 1 < bytes ? from[at + 1] : 0) : 0;
        text[i] = (char)(at < bytes ? BASE64[pair >> (10 - i * 6 % 8) & 63] : '=');
    }
    json = json_pack("{ss%}", "base64", text, length);
    free(text);
    return json;
}

size_t table_payload_room(const json_t *json) {
    return json_string_length(json) + json_string_length(json_object_get(json, "base64"));
}

bool table_payload_from_json(const json_t *json, char *to, size_t *bytes) {
    *bytes = json_string_length(json);
    if (json_is_string(json)) {
        memcpy(to, json_string_value(json), *bytes);
        return true;
    }
    const char *text = json_string_value(json_object_get(json, "base64"));
    if (text == NULL || json_object_size(json) != 1)
        return false;
    size_t digits = strspn(text, BASE64), padding = strspn(text + digits, "=");
    unsigned bits = 0;
    for (size_t i = 0; i < digits; i++) {
        bits = bits << 6 | (unsigned)(strchr(BASE64, text[i]) - BASE64);
        if (i % 4 != 0)
            to[(*bytes)++] = (char)(bits >> (6 - i % 4 * 2));
    }
    return text[digits + padding] == '\0' && padding <= 2 && (digits + padding) % 4 == 0;
}

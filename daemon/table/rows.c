#include "daemon/table/rows.h"

#include <inttypes.h>
#include <stdlib.h>

#include "proto/stored_tensor.h"

static bool id_list_reserve(struct id_list *list, size_t more, struct error *error) {
    if (list->ids != NULL && list->count + more <= list->capacity)
        return true;
    size_t capacity = 2 * list->count + more + 1;
    int64_t *ids = realloc(list->ids, capacity * sizeof *ids);
    if (ids == NULL)
        return table_out_of_memory(error);
    list->ids = ids;
    list->capacity = capacity;
    return true;
}

bool id_list_append(struct id_list *list, const int64_t *ids, size_t count, struct error *error) {
    if (!id_list_reserve(list, count, error))
        return false;
    if (count > 0)
        memcpy(list->ids + list->count, ids, count * sizeof *ids);
    list->count += count;
    return true;
}

static int compare_ids(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

int64_t id_list_sort(struct id_list *list) {
    if (list->count < 2)
        return -1;
    qsort(list->ids, list->count, sizeof *list->ids, compare_ids);
    int64_t repeated = -1;
    size_t distinct = 1;
    for (size_t i = 1; i < list->count; i++) {
        if (list->ids[i] != list->ids[distinct - 1])
            list->ids[distinct++] = list->ids[i];
        else if (repeated < 0)
            repeated = list->ids[i];
    }
    list->count = distinct;
    return repeated;
}

/* From the JSON `listed`, or if that is NULL from `packed`. */
static bool read_ids(const json_t *listed, const char *packed, size_t count, uint64_t first_row,
                     int64_t lowest, struct id_list *list, struct error *error) {
    if (listed != NULL && !json_is_array(listed))
        return arguments_refuse("ids", "a list", listed, error);
    if (!id_list_reserve(list, count, error))
        return false;
    for (size_t i = 0; i < count; i++) {
        const json_t *json = json_array_get(listed, i);
        int64_t id = json_integer_value(json);
        if (listed == NULL) {
            memcpy(&id, packed + i * sizeof id, sizeof id);
        } else if (!json_is_integer(json)) {
            arguments_refuse("an id", "an integer from 0 to 2^63 - 1", json, error);
            return error_prefix(error, "row %" PRIu64 ": ", first_row + i);
        }
        if (id < lowest)
            return error_set(error, STATUS_BAD_REQUEST,
                             "row %" PRIu64 ": an id must be 0 or more, got %" PRId64, first_row + i, id);
        list->ids[list->count++] = id;
    }
    return true;
}

bool id_list_decode(struct message_parts parts, int64_t lowest, struct id_list *list, struct error *error) {
    const json_t *listed = json_object_get(parts.arguments, "ids");
    if ((listed != NULL) == (json_object_get(parts.arguments, "bytes") != NULL) ||
        parts.body_bytes % sizeof(int64_t) != 0)
        return error_set(error, STATUS_BAD_REQUEST,
                         "give the ids either in \"ids\" or as a payload of int64");
    size_t count = listed != NULL ? json_array_size(listed) : parts.body_bytes / sizeof(int64_t);
    return read_ids(listed, parts.body, count, 0, lowest, list, error);
}

bool rows_blame(const struct rows *rows, size_t row, struct error *error) {
    return error_prefix(error, "row %" PRIu64 " (id %" PRId64 "): ", rows->first_row + row,
                        rows->ids.ids[row]);
}

static bool check_distinct(const struct rows *rows, struct error *error) {
    struct id_list sorted = {0};
    if (!id_list_append(&sorted, rows->ids.ids, rows->ids.count, error))
        return false;
    int64_t repeated = id_list_sort(&sorted);
    free(sorted.ids);
    for (size_t row = rows->ids.count; repeated >= 0 && row-- > 0;) {
        if (rows->ids.ids[row] == repeated) {
            error_set(error, STATUS_BAD_REQUEST, "the id comes twice");
            return rows_blame(rows, row, error);
        }
    }
    return true;
}

static bool check_list(const struct rows *rows, const char *name, const json_t *list, struct error *error) {
    if (!json_is_array(list))
        return arguments_refuse(name, "a list with a value for each row", list, error);
    return json_array_size(list) == rows->ids.count ||
           error_set(error, STATUS_SHAPE_MISMATCH, "there are %zu ids, but %s has %zu values",
                     rows->ids.count, name, json_array_size(list));
}

/* The next `bytes` of the payload, or NULL if it is too short. */
static const char *take_bytes(struct message_parts *parts, uint64_t bytes, struct error *error) {
    if (bytes > parts->body_bytes) {
        error_set(error, STATUS_BAD_REQUEST, "the payload is shorter than rows, dtype and payload_sizes say");
        return NULL;
    }
    const char *start = parts->body != NULL ? parts->body : "";
    parts->body = start + bytes;
    parts->body_bytes -= bytes;
    return start;
}

static bool refuse_vector(struct error *error) {
    return error_set(error, STATUS_BAD_REQUEST,
                     "the vector holds NaN or infinity, or is so large that a score could overflow");
}

static bool narrow_vector(const struct definition *definition, const float *values, void *to,
                          struct error *error) {
    const char *dtype = dtype_name(definition->dtype);
    if (dtype_find_not_finite(DTYPE_F32, values, definition->dim) < definition->dim)
        return refuse_vector(error);
    dtype_narrow(definition->dtype, values, to, definition->dim);
    size_t at = dtype_find_not_finite(definition->dtype, to, definition->dim);
    if (at < definition->dim)
        return error_set(error, STATUS_BAD_REQUEST,
                         "%g is too large for %s; scale the vectors down, or use a table of f32", values[at],
                         dtype);
    struct rounding_loss loss;
    return !stored_tensor_row_is_ruined(&(struct stored_tensor){.element = ELEMENT_F32}, values,
                                        definition->dtype, to, definition->dim, &loss) ||
           error_set(error, STATUS_BAD_REQUEST,
                     "values of at most %g are too small for %s; scale the vectors up, or use a table of f32",
                     loss.largest, dtype);
}

/* From the JSON `listed`, or if that is NULL from `packed`, which is of `dtype`. */
static bool read_vectors(const json_t *listed, const char *packed, enum dtype dtype,
                         const struct definition *definition, struct rows *rows, struct error *error) {
    size_t dim = definition->dim, bytes = definition_vector_bytes(definition);
    bool converts = listed != NULL || dtype != definition->dtype;
    if (converts && (rows->own_vectors = malloc(rows->ids.count * bytes + 1)) == NULL)
        return table_out_of_memory(error);
    rows->vectors = converts ? rows->own_vectors : packed;
    float values[TABLE_DIM_MAX];
    for (size_t row = 0; row < rows->ids.count; row++) {
        bool ok = true;
        if (listed != NULL)
            ok = table_vector_from_json(json_array_get(listed, row), values, dim,
                                        definition->metric == METRIC_COSINE, error);
        else if (converts)
            dtype_widen(dtype, packed + row * dim * dtype_bytes(dtype), values, dim);
        if (!ok || (converts && !narrow_vector(definition, values, rows->own_vectors + row * bytes, error)) ||
            !(definition_takes(definition, rows->vectors + row * bytes, values) || refuse_vector(error)))
            return rows_blame(rows, row, error);
    }
    return true;
}

static bool decode_vectors(struct message_parts *parts, const struct definition *definition,
                           struct rows *rows, struct error *error) {
    const json_t *listed = json_object_get(parts->arguments, "vectors");
    enum dtype dtype = DTYPE_NONE;
    int64_t dim = definition->dim;
    if (!arguments_dtype(parts->arguments, &dtype, error) ||
        !arguments_integer(parts->arguments, "dim", 0, INT64_MAX, &dim, error))
        return false;
    if (dim != definition->dim)
        return error_set(error, STATUS_SHAPE_MISMATCH,
                         "the table has dim=%" PRIu32 ", and the vectors have %" PRId64 " values each",
                         definition->dim, dim);
    if (listed != NULL && dtype != DTYPE_NONE)
        return error_set(error, STATUS_BAD_REQUEST,
                         "\"dtype\" is for vectors in the payload, not in \"vectors\"");
    if (listed != NULL)
        return check_list(rows, "vectors", listed, error) &&
               read_vectors(listed, NULL, DTYPE_F32, definition, rows, error);
    if (dtype == DTYPE_NONE)
        return true;
    const char *packed = take_bytes(parts, rows->ids.count * definition->dim * dtype_bytes(dtype), error);
    return packed != NULL && read_vectors(NULL, packed, dtype, definition, rows, error);
}

static bool check_value(const struct attribute *attribute, const json_t *value, struct error *error) {
    double real = 0;
    bool fits[] = {[ATTRIBUTE_INT] = json_is_integer(value),
                   [ATTRIBUTE_FLOAT] = table_float_from_json(value, &real),
                   [ATTRIBUTE_STR] = json_is_string(value),
                   [ATTRIBUTE_BOOL] = json_is_boolean(value)};
    if (!json_is_null(value) && !rows_value_is_kept(value) && !fits[attribute->type])
        return arguments_refuse(attribute->name, attribute_wanted(attribute->type), value, error);
    return json_string_length(value) <= TABLE_STRING_MAX ||
           error_set(error, STATUS_TOO_LARGE, "%s may have %d bytes, got %zu; keep long text in the payload",
                     attribute->name, TABLE_STRING_MAX, json_string_length(value));
}

static bool decode_attributes(json_t *attributes, const struct definition *definition, struct rows *rows,
                              struct error *error) {
    if (attributes != NULL && !json_is_object(attributes))
        return arguments_refuse("attributes", "an object with a list for each name", attributes, error);
    const char *name;
    json_t *list;
    json_object_foreach(attributes, name, list) {
        int number = definition_find(definition, name, strlen(name), error);
        for (size_t row = 0; number < 0 && row < rows->ids.count; row++) {
            if (!rows_value_is_kept(json_array_get(list, row)))
                return rows_blame(rows, row, error);
        }
        if (number < 0 || !check_list(rows, name, list, error))
            return false;
        for (size_t row = 0; row < rows->ids.count; row++) {
            if (!check_value(&definition->attributes[number], json_array_get(list, row), error))
                return rows_blame(rows, row, error);
        }
        rows->columns[number] = list;
    }
    return true;
}

/* `value` is the payload itself, which is decoded to `*room`, or if that is NULL its size. */
static bool read_payload(struct message_parts *parts, const json_t *value, char **room,
                         struct row_payload *payload, struct error *error) {
    payload->is_kept = rows_value_is_kept(value);
    if (json_is_null(value) || payload->is_kept)
        return true;
    if (*room != NULL) {
        if (!table_payload_from_json(value, *room, &payload->bytes))
            return arguments_refuse("a payload", "a string, {\"base64\": \"...\"} or null", value, error);
        payload->start = *room;
        *room += payload->bytes;
    } else {
        if (!json_is_integer(value))
            return arguments_refuse("a payload's size", "a whole number or null", value, error);
        payload->bytes = (size_t)json_integer_value(value);
        if ((payload->start = take_bytes(parts, payload->bytes, error)) == NULL)
            return false;
    }
    return payload->bytes <= TABLE_PAYLOAD_MAX ||
           error_set(error, STATUS_TOO_LARGE, "a payload may have %d bytes, got %zu", TABLE_PAYLOAD_MAX,
                     payload->bytes);
}

static bool decode_payloads(struct message_parts *parts, struct rows *rows, struct error *error) {
    const json_t *listed = json_object_get(parts->arguments, "payloads");
    const json_t *sizes = json_object_get(parts->arguments, "payload_sizes");
    const json_t *list = listed != NULL ? listed : sizes;
    if (list == NULL)
        return true;
    if (listed != NULL && sizes != NULL)
        return error_set(error, STATUS_BAD_REQUEST, "give either \"payloads\" or \"payload_sizes\"");
    if (!check_list(rows, "payloads", list, error))
        return false;
    size_t bytes = 1;
    for (size_t row = 0; row < json_array_size(listed); row++)
        bytes += table_payload_room(json_array_get(listed, row));
    rows->payloads = calloc(rows->ids.count + 1, sizeof *rows->payloads);
    if (rows->payloads == NULL || (listed != NULL && (rows->own_payloads = malloc(bytes)) == NULL))
        return table_out_of_memory(error);
    char *room = rows->own_payloads;
    for (size_t row = 0; row < rows->ids.count; row++) {
        if (!read_payload(parts, json_array_get(list, row), &room, &rows->payloads[row], error))
            return rows_blame(rows, row, error);
    }
    return true;
}

bool rows_decode(struct message_parts parts, const struct definition *definition, uint64_t first_row,
                 struct rows *rows, struct error *error) {
    *rows = (struct rows){.first_row = first_row};
    const json_t *listed = json_object_get(parts.arguments, "ids");
    int64_t count = (int64_t)json_array_size(listed);
    if ((listed != NULL) == (json_object_get(parts.arguments, "rows") != NULL))
        return error_set(error, STATUS_BAD_REQUEST,
                         "upsert needs either \"ids\", or \"rows\" and a payload that starts with the ids");
    if (!arguments_integer(parts.arguments, "rows", 0, TABLE_SLOTS_MAX, &count, error))
        return false;
    const char *packed = take_bytes(&parts, listed != NULL ? 0 : (size_t)count * sizeof(int64_t), error);
    return packed != NULL && read_ids(listed, packed, (size_t)count, first_row, 0, &rows->ids, error) &&
           check_distinct(rows, error) && decode_vectors(&parts, definition, rows, error) &&
           decode_attributes(json_object_get(parts.arguments, "attributes"), definition, rows, error) &&
           decode_payloads(&parts, rows, error) &&
           (parts.body_bytes == 0 ||
            error_set(error, STATUS_BAD_REQUEST,
                      "the payload has %zu bytes more than rows, dtype and payload_sizes say",
                      parts.body_bytes));
}

void rows_free(struct rows *rows) {
    free(rows->ids.ids);
    free(rows->payloads);
    free(rows->own_vectors);
    free(rows->own_payloads);
    *rows = (struct rows){0};
}

#include "daemon/table/definition.h"

#include <ctype.h>
#include <strings.h>

#include "proto/message.h"

static const char *const metrics[] = {[METRIC_DOT] = "dot", [METRIC_COSINE] = "cosine", [METRIC_L2] = "l2"};
static const char *const types[] = {
    [ATTRIBUTE_INT] = "int", [ATTRIBUTE_FLOAT] = "float", [ATTRIBUTE_STR] = "str", [ATTRIBUTE_BOOL] = "bool"};

static int find_word(const json_t *json, const char *const *words, size_t count) {
    for (size_t i = 0; json_is_string(json) && i < count; i++) {
        if (strcmp(json_string_value(json), words[i]) == 0)
            return (int)i;
    }
    return -1;
}

static bool check_attribute_name(const char *name, struct error *error) {
    static const char *const reserved[] = {"id", "and", "or", "not", "in", "is", "null", "true", "false"};
    bool plain =
        name[0] != '\0' && !isdigit((unsigned char)name[0]) && strlen(name) <= TABLE_ATTRIBUTE_NAME_MAX;
    for (const char *at = name; plain && *at != '\0'; at++)
        plain = isalnum((unsigned char)*at) || *at == '_';
    if (!plain)
        return error_set(
            error, STATUS_BAD_REQUEST,
            "an attribute's name is 1 to %d ASCII letters, digits and _, and starts with no digit; "
            "got \"%.100s\"",
            TABLE_ATTRIBUTE_NAME_MAX, name);
    for (size_t i = 0; i < COUNT_OF(reserved); i++) {
        if (strcasecmp(name, reserved[i]) == 0)
            return error_set(error, STATUS_BAD_REQUEST,
                             "an attribute cannot be named \"%s\", which has a meaning in filters", name);
    }
    return true;
}

static bool read_attributes(json_t *attributes, struct definition *definition, struct error *error) {
    if (attributes != NULL && !json_is_object(attributes))
        return arguments_refuse("attributes", "an object that gives each name's type", attributes, error);
    if (json_object_size(attributes) > TABLE_ATTRIBUTES_MAX)
        return error_set(error, STATUS_TOO_LARGE, "a table may have %d attributes, got %zu",
                         TABLE_ATTRIBUTES_MAX, json_object_size(attributes));
    const char *name;
    json_t *value;
    json_object_foreach(attributes, name, value) {
        if (!check_attribute_name(name, error))
            return false;
        int type = find_word(value, types, COUNT_OF(types));
        if (type < 0) {
            arguments_refuse("the type", "\"int\", \"float\", \"str\" or \"bool\"", value, error);
            return error_prefix(error, "attribute \"%s\": ", name);
        }
        struct attribute *attribute = &definition->attributes[definition->attribute_count++];
        memcpy(attribute->name, name, strlen(name));
        attribute->type = (enum attribute_type)type;
    }
    return true;
}

bool definition_from_json(const json_t *json, struct definition *definition, struct error *error) {
    *definition = (struct definition){.dtype = DTYPE_F32};
    int64_t dim = 0;
    if (!arguments_require(json, "dim", error) ||
        !arguments_integer(json, "dim", 1, TABLE_DIM_MAX, &dim, error) ||
        !arguments_dtype(json, &definition->dtype, error))
        return false;
    definition->dim = (uint32_t)dim;
    const json_t *metric = json_object_get(json, "metric");
    int number = metric != NULL ? find_word(metric, metrics, COUNT_OF(metrics)) : METRIC_DOT;
    if (number < 0)
        return arguments_refuse("metric", "\"dot\", \"cosine\" or \"l2\"", metric, error);
    definition->metric = (enum metric)number;
    return read_attributes(json_object_get(json, "attributes"), definition, error);
}

json_t *definition_to_json(const struct definition *definition) {
    json_t *attributes = json_object();
    for (uint32_t i = 0; i < definition->attribute_count; i++) {
        const struct attribute *attribute = &definition->attributes[i];
        if (json_object_set_new(attributes, attribute->name, json_string(types[attribute->type])) != 0) {
            json_decref(attributes);
            return NULL;
        }
    }
    return json_pack("{sissssso}", "dim", (int)definition->dim, "metric", metrics[definition->metric],
                     "dtype", dtype_name(definition->dtype), "attributes", attributes);
}

int definition_find(const struct definition *definition, const char *name, size_t name_bytes,
                    struct error *error) {
    for (uint32_t i = 0; i < definition->attribute_count; i++) {
        const char *known = definition->attributes[i].name;
        if (strlen(known) == name_bytes && memcmp(known, name, name_bytes) == 0)
            return (int)i;
    }
    struct message_list names = {0};
    for (uint32_t i = 0; i < definition->attribute_count; i++)
        message_list_add(&names, "%s", definition->attributes[i].name);
    error_set(error, STATUS_BAD_REQUEST, "the table has no attribute \"%.*s\"; it has %s",
              name_bytes < 100 ? (int)name_bytes : 100, name,
              names.count > 0 ? message_list_text(&names) : "none");
    return -1;
}

const char *attribute_wanted(enum attribute_type type) {
    static const char *const wanted[] = {[ATTRIBUTE_INT] = "an integer",
                                         [ATTRIBUTE_FLOAT] = "a number",
                                         [ATTRIBUTE_STR] = "a string",
                                         [ATTRIBUTE_BOOL] = "true or false"};
    return wanted[type];
}

bool definition_takes(const struct definition *definition, const void *vector, float *scratch) {
    dtype_widen(definition->dtype, vector, scratch, definition->dim);
    /* Several sums, which the processor works on side by side. */
    double sums[8] = {0}, squares = 0;
    size_t whole = definition->dim - definition->dim % COUNT_OF(sums);
    for (size_t i = 0; i < whole; i += COUNT_OF(sums)) {
        for (size_t j = 0; j < COUNT_OF(sums); j++)
            sums[j] += (double)scratch[i + j] * scratch[i + j];
    }
    for (size_t i = whole; i < definition->dim; i++)
        squares += (double)scratch[i] * scratch[i];
    for (size_t j = 0; j < COUNT_OF(sums); j++)
        squares += sums[j];
    return score_takes(definition->metric, squares);
}

#include "daemon/table/arguments.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto/frame.h"

static bool is_listed(const char *name, const char *names) {
    size_t bytes = strlen(name);
    for (; *names != '\0'; names = strchr(names, ' ') + 1) {
        if (strcspn(names, " ") == bytes && memcmp(names, name, bytes) == 0)
            return true;
    }
    return false;
}

bool arguments_check_names(const json_t *arguments, const char *op, const char *names, struct error *error) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)arguments, name, value) {
        if (!is_listed(name, names) && !is_listed(name, "op id bytes "))
            return error_set(error, STATUS_BAD_REQUEST, "%s has no field \"%.100s\"; it takes: %.*s", op,
                             name, (int)strlen(names) - 1, names);
    }
    return true;
}

bool arguments_require(const json_t *arguments, const char *name, struct error *error) {
    return json_object_get(arguments, name) != NULL ||
           error_set(error, STATUS_BAD_REQUEST, "the request needs \"%s\"", name);
}

bool arguments_refuse(const char *name, const char *wanted, const json_t *came, struct error *error) {
    char text[100] = "";
    bool is_short = !json_is_array(came) && !json_is_object(came) &&
                    json_dumpb(came, text, sizeof text - 1, JSON_ENCODE_ANY) < sizeof text;
    return error_set(error, STATUS_BAD_REQUEST, "%s must be %s, got %s", name, wanted,
                     is_short ? text : frame_describe(came));
}

bool arguments_integer(const json_t *arguments, const char *name, int64_t min, int64_t max, int64_t *value,
                       struct error *error) {
    const json_t *json = json_object_get(arguments, name);
    if (json == NULL)
        return true;
    if (json_is_integer(json) && json_integer_value(json) >= min && json_integer_value(json) <= max) {
        *value = json_integer_value(json);
        return true;
    }
    char wanted[80];
    (void)snprintf(wanted, sizeof wanted, "a whole number from %" PRId64 " to %" PRId64, min, max);
    return arguments_refuse(name, wanted, json, error);
}

bool arguments_flag(const json_t *arguments, const char *name, bool *value, struct error *error) {
    const json_t *json = json_object_get(arguments, name);
    if (json == NULL)
        return true;
    *value = json_is_true(json);
    return json_is_boolean(json) || arguments_refuse(name, "true or false", json, error);
}

bool arguments_text(const json_t *arguments, const char *name, const char **value, struct error *error) {
    const json_t *json = json_object_get(arguments, name);
    if (json_is_string(json))
        *value = json_string_value(json);
    return json == NULL || json_is_string(json) || arguments_refuse(name, "a string", json, error);
}

bool arguments_dtype(const json_t *arguments, enum dtype *dtype, struct error *error) {
    const json_t *json = json_object_get(arguments, "dtype");
    return json == NULL || (json_is_string(json) && dtype_parse(json_string_value(json), dtype)) ||
           arguments_refuse("dtype", "\"f32\", \"f16\" or \"bf16\"", json, error);
}

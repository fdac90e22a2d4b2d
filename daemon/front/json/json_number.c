#include "daemon/front/json/json_number.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "proto/frame.h"

static bool read_name(const char *name, float *value) {
    if (strcmp(name, "NaN") == 0)
        *value = NAN;
    else if (strcmp(name, "Infinity") == 0)
        *value = INFINITY;
    else if (strcmp(name, "-Infinity") == 0)
        *value = -INFINITY;
    else
        return false;
    return true;
}

bool json_number_read(const json_t *json, float *value, struct error *error) {
    if (json_is_integer(json)) {
        *value = (float)json_integer_value(json);
        return true;
    }
    if (json_is_real(json)) {
        *value = (float)json_real_value(json);
        return isfinite(*value) ||
               error_set(error, STATUS_BAD_REQUEST, "%g overflows f32; scale it down", json_real_value(json));
    }
    return (json_is_string(json) && read_name(json_string_value(json), value)) ||
           error_set(error, STATUS_BAD_REQUEST,
                     "wanted a number, \"NaN\", \"Infinity\" or \"-Infinity\", got %s", frame_describe(json));
}

size_t json_number_write(float value, char text[JSON_NUMBER_BYTES]) {
    if (!isfinite(value)) {
        const char *infinity = value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
        return (size_t)(stpcpy(text, isnan(value) ? "\"NaN\"" : infinity) - text);
    }
    char *end = text + snprintf(text, JSON_NUMBER_BYTES, "%.17g", (double)value);
    if (strpbrk(text, ".e") == NULL)
        end = stpcpy(end, ".0"); /* or readers would make it an integer, and lose the sign of zero */
    return (size_t)(end - text);
}

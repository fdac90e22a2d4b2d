/* What the daemon and its clients share about tables: limits, the file's marks, and how values look in JSON.
 * Any thread. */
#ifndef PROTO_TABLE_H
#define PROTO_TABLE_H

#include <jansson.h>
#include <stdint.h>

#include "proto/status.h"

enum {
    TABLES_MAX = 256,
    TABLE_ATTRIBUTE_NAME_MAX = 63, /* bytes, as are the next two */
    TABLE_STRING_MAX = 1 << 16,
    TABLE_PAYLOAD_MAX = 1 << 20,
    TABLE_GET_BYTES_MAX = 48 << 20, /* of one reply to get */
    TABLE_IDS_MAX = 1 << 22,        /* in one reply to ids */

    /* A table's SQLite file has these as its application_id ("mmdt") and user_version. */
    TABLE_FILE_ID = 0x6d6d6474,
    TABLE_FILE_FORMAT = 1,
};

/* Reads a list of `dim` numbers as f32, and fails if rounding would ruin it. With `any_scale`, which is for
 * cosines, one that is out of f32's range is scaled into it by a power of two instead. */
MUST_CHECK bool table_vector_from_json(const json_t *list, float *to, size_t dim, bool any_scale,
                                       struct error *error);
/* The same from f64. */
MUST_CHECK bool table_narrow_vector(const double *from, float *to, size_t dim, bool any_scale,
                                    struct error *error);

/* A float attribute is a number, "Infinity" or "-Infinity". False for anything else. */
MUST_CHECK bool table_float_from_json(const json_t *json, double *value);
json_t *table_float_to_json(double value);

/* A payload is a string if it is UTF-8 with no NUL, and else {"base64": "..."}. */
json_t *table_payload_to_json(const void *payload, size_t bytes);
/* The most bytes that such a value can stand for. */
size_t table_payload_room(const json_t *json);
/* False for any other kind of value. */
MUST_CHECK bool table_payload_from_json(const json_t *json, char *to, size_t *bytes);

#endif

/* What is fixed when a table is created. A plain value; any thread. */
#ifndef DAEMON_TABLE_DEFINITION_H
#define DAEMON_TABLE_DEFINITION_H

#include "daemon/backend/table.h"
#include "daemon/table/arguments.h"

enum attribute_type { ATTRIBUTE_INT, ATTRIBUTE_FLOAT, ATTRIBUTE_STR, ATTRIBUTE_BOOL };

struct attribute {
    char name[TABLE_ATTRIBUTE_NAME_MAX + 1];
    enum attribute_type type;
};

struct definition {
    uint32_t dim;
    enum metric metric;
    enum dtype dtype;
    uint32_t attribute_count;
    struct attribute attributes[TABLE_ATTRIBUTES_MAX];
};

/* Reads the fields dim, metric, dtype and attributes, and ignores any others. */
MUST_CHECK bool definition_from_json(const json_t *json, struct definition *definition, struct error *error);
/* NULL if memory ran out. */
json_t *definition_to_json(const struct definition *definition);

/* The attribute's number, or -1 with an error that lists the others. */
int definition_find(const struct definition *definition, const char *name, size_t name_bytes,
                    struct error *error);

/* For messages: "a whole number", "a string". */
const char *attribute_wanted(enum attribute_type type);

static inline size_t definition_vector_bytes(const struct definition *definition) {
    return definition->dim * dtype_bytes(definition->dtype);
}

/* Whether a vector of the table's dtype may be a row. `scratch` has room for `dim` values. */
bool definition_takes(const struct definition *definition, const void *vector, float *scratch);

#endif

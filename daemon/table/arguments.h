/* Reads the fields of a table operation's JSON object. A field that is absent leaves its variable alone.
 * Any thread. */
#ifndef DAEMON_TABLE_ARGUMENTS_H
#define DAEMON_TABLE_ARGUMENTS_H

#include "proto/dtype.h"
#include "proto/table.h"

/* `names` are the operation's own fields, each followed by a space. */
MUST_CHECK bool arguments_check_names(const json_t *arguments, const char *op, const char *names,
                                      struct error *error);
MUST_CHECK bool arguments_require(const json_t *arguments, const char *name, struct error *error);

MUST_CHECK bool arguments_integer(const json_t *arguments, const char *name, int64_t min, int64_t max,
                                  int64_t *value, struct error *error);
MUST_CHECK bool arguments_flag(const json_t *arguments, const char *name, bool *value, struct error *error);
MUST_CHECK bool arguments_text(const json_t *arguments, const char *name, const char **value,
                               struct error *error);
MUST_CHECK bool arguments_dtype(const json_t *arguments, enum dtype *dtype, struct error *error);

/* Sets the error that `name` must be `wanted`, quoting what came, and returns false. */
bool arguments_refuse(const char *name, const char *wanted, const json_t *came, struct error *error);

static inline bool table_out_of_memory(struct error *error) {
    error_set(error, STATUS_OVERLOADED, "the daemon is out of memory");
    return false;
}

#endif

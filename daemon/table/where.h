/* From a `where` expression and its parameters to a filter's tests. Any thread. */
#ifndef DAEMON_TABLE_WHERE_H
#define DAEMON_TABLE_WHERE_H

#include "daemon/table/filter.h"

enum { WHERE_BYTES_MAX = 1 << 20 };

/* Adds the expression's tests. `params` is an object, or NULL. */
MUST_CHECK bool where_parse(const char *text, const json_t *params, const struct definition *definition,
                            struct filter *filter, struct error *error);

#endif

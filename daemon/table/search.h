/* Gives a search the filter and the threshold that its request states. Any thread. It allocates, and takes
 * time in proportion to the request's length. */
#ifndef DAEMON_TABLE_SEARCH_H
#define DAEMON_TABLE_SEARCH_H

#include <jansson.h>

#include "daemon/core/request.h"

#define SEARCH_FILTER_FIELDS "where params only exclude threshold "

/* Reads those fields of `arguments`, which may be NULL, into a request whose `matrix` is a table. The request
 * does not point into `arguments`. */
MUST_CHECK bool search_set_filter(struct request *request, const json_t *arguments, struct error *error);

/* The memory that the filter takes. */
size_t search_filter_bytes(const struct request *request);

/* For before the request's matrix is released. Ignores a product, and a search with no filter. */
void search_free_filter(struct request *request);

#endif

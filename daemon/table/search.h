/* Gives a search the filter and the threshold that its request states. Any thread. It allocates, and takes
 * time in proportion to the request's length. */
#ifndef DAEMON_TABLE_SEARCH_H
#define DAEMON_TABLE_SEARCH_H

#include <jansson.h>

#include "daemon/core/request.h"

#define SEARCH_FILTER_FIELDS "where params only exclude threshold "

/* Reads those fields of `arguments` into a request that has passed request_validate_search. The request does
 * not point into `arguments`. */
MUST_CHECK bool search_set_filter(struct request *request, const json_t *arguments, struct error *error);

/* For before the request's matrix is released. Ignores a product, and a search with no filter. */
void search_free_filter(struct request *request);

#endif

/* Builds a search's filter out of tests, in the form that kernels/filter.h describes. One thread at a time.
 *
 * Each test starts out leading to FILTER_PASS or FILTER_FAIL, and filter_join redirects those exits to the
 * tests that follow. Negation is pushed down to the tests, where NULL then fails either way, as in SQL. */
#ifndef DAEMON_TABLE_FILTER_H
#define DAEMON_TABLE_FILTER_H

#include "daemon/table/definition.h"
#include "daemon/table/dictionary.h"

/* Starts zeroed but for the dictionary. */
struct filter {
    struct search_filter program;
    struct dictionary *dictionary;
    struct filter_test *tests;
    int64_t *values, *strings; /* `strings` are the keys that it holds */
    uint32_t string_count;
    size_t string_bytes; /* that those may take in the dictionary */
    uint32_t test_capacity, value_capacity, string_capacity;
};

void filter_free(struct filter *filter);

/* Adds a test that passes the keys from `low` to `high`, or if `negated` the others. NULL passes neither. */
MUST_CHECK bool filter_add_range(struct filter *filter, uint16_t column, __int128 low, __int128 high,
                                 bool negated, struct error *error);

/* The same for the values added since `value_count` was `first_value`. */
MUST_CHECK bool filter_add_value(struct filter *filter, int64_t value, struct error *error);
MUST_CHECK bool filter_add_set(struct filter *filter, uint16_t column, uint32_t first_value, bool negated,
                               struct error *error);

/* Sets whether the last test passes NULL. */
void filter_set_null(struct filter *filter, bool passes);

/* The tests from `first_test` on must all pass, or any of them, together with those added next. */
void filter_join(struct filter *filter, uint32_t first_test, bool all);

/* A string's key, which the filter holds until it is freed. */
MUST_CHECK bool filter_string_key(struct filter *filter, const char *text, size_t bytes, int64_t *key,
                                  struct error *error);

#endif

#include "daemon/table/filter.h"

#include <stdlib.h>

void filter_free(struct filter *filter) {
    for (uint32_t i = 0; i < filter->string_count; i++)
        dictionary_release(filter->dictionary, filter->strings[i]);
    free(filter->tests);
    free(filter->values);
    free(filter->strings);
}

/* The array with room for one more item, or NULL, which leaves it as it was. */
static void *grow(void *array, uint32_t count, uint32_t *capacity, size_t item_bytes) {
    if (count < *capacity)
        return array;
    void *grown = realloc(array, (2 * (size_t)count + 8) * item_bytes);
    if (grown != NULL)
        *capacity = 2 * count + 8;
    return grown;
}

static bool append(int64_t **array, uint32_t *count, uint32_t *capacity, int64_t value, struct error *error) {
    if (*count == SEARCH_PASS_VALUES)
        return error_set(error, STATUS_TOO_LARGE, "where, only and exclude may list %d values in all",
                         SEARCH_PASS_VALUES);
    int64_t *grown = grow(*array, *count, capacity, sizeof value);
    if (grown == NULL)
        return table_out_of_memory(error);
    grown[(*count)++] = value;
    *array = grown;
    return true;
}

bool filter_add_range(struct filter *filter, uint16_t column, __int128 low, __int128 high, bool negated,
                      struct error *error) {
    if (filter->program.test_count == FILTER_TESTS_MAX)
        return error_set(error, STATUS_TOO_LARGE, "a filter may have %d comparisons; use `in` for lists",
                         FILTER_TESTS_MAX);
    struct filter_test *tests =
        grow(filter->tests, filter->program.test_count, &filter->test_capacity, sizeof *tests);
    if (tests == NULL)
        return table_out_of_memory(error);
    low = low < INT64_MIN ? INT64_MIN : low;
    high = high > INT64_MAX ? INT64_MAX : high;
    tests[filter->program.test_count++] =
        (struct filter_test){.low = low <= high ? (int64_t)low : 1,
                             .high = low <= high ? (int64_t)high : 0,
                             .column = column,
                             .if_inside = negated ? FILTER_FAIL : FILTER_PASS,
                             .if_outside = negated ? FILTER_PASS : FILTER_FAIL,
                             .if_null = FILTER_FAIL};
    filter->program.tests = filter->tests = tests;
    return true;
}

bool filter_add_value(struct filter *filter, int64_t value, struct error *error) {
    bool added = append(&filter->values, &filter->program.value_count, &filter->value_capacity, value, error);
    filter->program.values = filter->values;
    return added;
}

static int compare_keys(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

bool filter_add_set(struct filter *filter, uint16_t column, uint32_t first_value, bool negated,
                    struct error *error) {
    uint32_t count = filter->program.value_count - first_value;
    if (count == 0)
        return filter_add_range(filter, column, 1, 0, negated, error);
    int64_t *values = filter->values + first_value;
    qsort(values, count, sizeof *values, compare_keys);
    uint32_t distinct = 1;
    for (uint32_t i = 1; i < count; i++) {
        if (values[i] != values[distinct - 1])
            values[distinct++] = values[i];
    }
    filter->program.value_count = first_value + distinct;
    if (!filter_add_range(filter, column, values[0], values[distinct - 1], negated, error))
        return false;
    struct filter_test *test = &filter->tests[filter->program.test_count - 1];
    test->first_value = first_value;
    test->value_count = distinct;
    return true;
}

void filter_set_null(struct filter *filter, bool passes) {
    filter->tests[filter->program.test_count - 1].if_null = passes ? FILTER_PASS : FILTER_FAIL;
}

void filter_join(struct filter *filter, uint32_t first_test, bool all) {
    uint16_t undecided = all ? FILTER_PASS : FILTER_FAIL, next = (uint16_t)filter->program.test_count;
    for (uint32_t i = first_test; i < next; i++) {
        uint16_t *exits[] = {&filter->tests[i].if_inside, &filter->tests[i].if_outside,
                             &filter->tests[i].if_null};
        for (size_t j = 0; j < COUNT_OF(exits); j++)
            *exits[j] = *exits[j] == undecided ? next : *exits[j];
    }
}

bool filter_string_key(struct filter *filter, const char *text, size_t bytes, int64_t *key,
                       struct error *error) {
    if (bytes > TABLE_STRING_MAX)
        return error_set(error, STATUS_TOO_LARGE, "a string may have %d bytes, got %zu", TABLE_STRING_MAX,
                         bytes);
    filter->string_bytes += DICTIONARY_ENTRY_BYTES + bytes;
    *key = dictionary_hold(filter->dictionary, text, bytes);
    if (*key == 0)
        return table_out_of_memory(error);
    if (append(&filter->strings, &filter->string_count, &filter->string_capacity, *key, error))
        return true;
    dictionary_release(filter->dictionary, *key);
    return false;
}

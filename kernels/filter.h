/* A filter as the CPU and the GPU run it: tests that each look at one key of a row, and name the next test.
 *
 * A row starts at test 0 and moves only forwards, until it reaches FILTER_PASS or FILTER_FAIL. The jumps
 * express `and`, `or` and `not`. Every attribute is an int64 key that orders as its values do: an int is
 * itself, a float is `filter_float_key`, and a string is its number in a dictionary. */
#ifndef KERNELS_FILTER_H
#define KERNELS_FILTER_H

#include <string.h>

#include "kernels/numerics.h"

enum { FILTER_PASS = 0xfffe, FILTER_FAIL = 0xffff };
enum { FILTER_ID = 0xff }; /* as a column: the row's id, which is never NULL */

struct filter_test {
    /* A key is inside if it lies from `low` to `high`, both included, and, unless `value_count` is 0, is also
     * among that many of the filter's values, which ascend from `first_value`. */
    int64_t low, high;
    uint32_t first_value, value_count;
    uint16_t column; /* an attribute's number, or FILTER_ID */
    uint16_t if_inside, if_outside, if_null;
};

/* Not for NaN. Both zeros have key 0, and neighbouring doubles have neighbouring keys. */
NUMERICS int64_t filter_float_key(double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits < 0 ? -(bits & INT64_MAX) : bits;
}

NUMERICS bool filter_is_in_range(const struct filter_test *test, int64_t key) {
    return (key >= test->low) & (key <= test->high);
}

NUMERICS bool filter_is_inside(const struct filter_test *test, const int64_t *values, int64_t key) {
    if (!filter_is_in_range(test, key))
        return false;
    if (test->value_count == 0)
        return true;
    const int64_t *at = values + test->first_value;
    for (uint32_t left = test->value_count; left > 1; left -= left / 2)
        at += at[left / 2] <= key ? left / 2 : 0;
    return *at == key;
}

#endif

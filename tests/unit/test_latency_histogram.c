/* The histogram behind every published latency. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

/* The unit tests link the daemon's library, which has none of the clients' code. */
#include "clients/cli/histogram.c" /* NOLINT(bugprone-suspicious-include) */

static void quantiles_are_true_to_a_fifth_of_a_percent(void **state) {
    (void)state;
    static struct histogram histogram;
    for (uint64_t ns = 1; ns < (uint64_t)1 << HISTOGRAM_RANGE_BITS; ns += ns / 7 + 1) {
        histogram = (struct histogram){0};
        histogram_add(&histogram, ns);
        histogram_add(&histogram, UINT64_MAX / 2);
        assert_true(fabs(histogram_quantile_us(&histogram, 0.5) * 1e3 / (double)ns - 1) <= 0.002);
    }
}

static void merged_ranks_count_every_sample(void **state) {
    (void)state;
    static struct histogram halves[2];
    assert_true(histogram_quantile_us(&halves[0], 0.5) == 0);
    for (uint64_t ns = 1; ns <= 200; ns++)
        histogram_add(&halves[ns % 2], ns);
    histogram_merge(&halves[1], &halves[0]);
    assert_int_equal(lround(histogram_quantile_us(&halves[1], 0.5) * 1e3), 100);
    assert_int_equal(lround(histogram_quantile_us(&halves[1], 0.99) * 1e3), 198);
    assert_int_equal(lround(histogram_quantile_us(&halves[1], 1) * 1e3), 200);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantiles_are_true_to_a_fifth_of_a_percent),
        cmocka_unit_test(merged_ranks_count_every_sample),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

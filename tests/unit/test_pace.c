/* The prediction of steady callers, on a clock of the test's own. */
#include "daemon/core/pace.h"
#include "tests/unit/core_support.h"

static const uint64_t us = 1000, ms = 1000000, spin_ns = 2000000;
static struct pace pace;
static char callers[PACE_CALLERS + 1];

static int start(void **state) {
    (void)state;
    pace = (struct pace){.spin_ns = spin_ns};
    return 0;
}

/* Whether the engine would be awake for a request at `due_ns`, and by less than a millisecond. */
static bool is_expected(uint64_t last_ns, uint64_t due_ns) {
    uint64_t wake_ns = pace_wake_ns(&pace, last_ns);
    return wake_ns < due_ns && wake_ns > due_ns - ms && pace_wake_ns(&pace, due_ns) <= due_ns;
}

static void a_steady_caller_is_expected_and_hardly_spun_for(void **state) {
    for (uint64_t period_ns = 3 * ms; period_ns < 5000 * ms; period_ns *= 3) {
        start(state);
        for (uint64_t i = 1; i < 30; i++) {
            uint64_t now_ns = i * period_ns + i * i % 7 * 10 * us;
            assert_true(i <= 4 || is_expected(now_ns - period_ns + 500 * us, now_ns));
            assert_in_range(pace_note_request(&pace, callers, now_ns), i < 4 ? spin_ns : 1,
                            i < 4 ? spin_ns : 200 * us);
        }
    }
}

static void a_caller_that_stops_is_expected_once(void **state) {
    (void)state;
    for (uint64_t i = 1; i <= 10; i++)
        pace_note_request(&pace, callers, i * 10 * ms);
    assert_true(is_expected(101 * ms, 110 * ms));
    assert_int_equal(pace_wake_ns(&pace, 111 * ms), UINT64_MAX);
}

static void one_late_request_does_not_end_the_pace(void **state) {
    (void)state;
    for (uint64_t i = 1; i <= 12; i++)
        pace_note_request(&pace, callers, i * 10 * ms + (i == 11 ? 4 * ms : 0));
    assert_true(is_expected(121 * ms, 130 * ms));
}

static void irregular_and_busy_callers_get_the_whole_spin(void **state) {
    (void)state;
    uint64_t now_ns = 0;
    for (uint64_t i = 1; i < 200; i++) {
        now_ns += i < 100 ? (3 + i * 37 % 101) * ms : 500 * us;
        assert_int_equal(pace_note_request(&pace, callers, now_ns), spin_ns);
        assert_int_equal(pace_wake_ns(&pace, now_ns), UINT64_MAX);
    }
}

static void the_spin_covers_a_whole_burst(void **state) {
    (void)state;
    for (uint64_t i = 1; i < 10; i++) {
        for (uint64_t request = 0; request < 3; request++) {
            uint64_t wanted_ns = pace_note_request(&pace, callers, i * 20 * ms + request * 600 * us);
            assert_in_range(wanted_ns, (2 - request) * 600 * us, spin_ns);
        }
    }
    assert_true(is_expected(182 * ms, 200 * ms));
}

static void each_caller_has_its_own_pace_and_the_least_recent_is_forgotten(void **state) {
    (void)state;
    for (uint64_t now_ms = 1; now_ms <= 100; now_ms++) {
        if (now_ms % 10 == 0)
            pace_note_request(&pace, &callers[0], now_ms * ms);
        if (now_ms % 7 == 0)
            pace_note_request(&pace, &callers[1], now_ms * ms);
    }
    assert_true(is_expected(101 * ms, 105 * ms));
    for (size_t i = 2; i <= PACE_CALLERS; i++)
        pace_note_request(&pace, &callers[i], 101 * ms);
    assert_true(is_expected(101 * ms, 110 * ms));
}

static void late_wakeups_bring_the_next_forward(void **state) {
    (void)state;
    for (uint64_t i = 1; i <= 10; i++)
        pace_note_request(&pace, callers, i * 10 * ms);
    uint64_t wake_ns = pace_wake_ns(&pace, 101 * ms);
    for (int i = 0; i < 10; i++) {
        pace_note_wakeup(&pace, 50 * ms, 50 * ms + 700 * us);
        pace_note_wakeup(&pace, 50 * ms, 40 * ms);
    }
    assert_in_range(wake_ns - pace_wake_ns(&pace, 101 * ms), 690 * us, 700 * us);
}

static void sleeps_are_short_only_while_a_frequent_caller_keeps_coming(void **state) {
    (void)state;
    static const uint64_t times_ms[] = {1000, 1030, 1200, 1290, 1295, 1480};
    for (size_t i = 0; i < COUNT_OF(times_ms); i++) {
        uint64_t now_ns = times_ms[i] * ms;
        pace_note_request(&pace, callers, now_ns);
        assert_int_equal(pace_sleep_limit_ns(&pace, now_ns + 300 * ms) < now_ns + 301 * ms, i >= 3);
    }
    for (uint64_t second = 3; second < 20; second++) {
        pace_note_request(&pace, &callers[1], second * 1000 * ms);
        assert_int_equal(pace_sleep_limit_ns(&pace, second * 1000 * ms), UINT64_MAX);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_steady_caller_is_expected_and_hardly_spun_for, start),
        cmocka_unit_test_setup(a_caller_that_stops_is_expected_once, start),
        cmocka_unit_test_setup(one_late_request_does_not_end_the_pace, start),
        cmocka_unit_test_setup(irregular_and_busy_callers_get_the_whole_spin, start),
        cmocka_unit_test_setup(the_spin_covers_a_whole_burst, start),
        cmocka_unit_test_setup(each_caller_has_its_own_pace_and_the_least_recent_is_forgotten, start),
        cmocka_unit_test_setup(late_wakeups_bring_the_next_forward, start),
        cmocka_unit_test_setup(sleeps_are_short_only_while_a_frequent_caller_keeps_coming, start),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

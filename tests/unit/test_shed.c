/* When new HTTP connections make a storm, and what a glance at one shows. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <string.h>

#include "daemon/front/http/shed.h"

#define FOLDER "/v2/models/"
#define LINE "POST " FOLDER "w/infer HTTP/1.1\r\n"

/* For 900 ms. Returns how many of them were met as part of a storm. */
static int arrive(struct shed *shed, uint64_t start_ms, int per_ms) {
    int in_storm = 0;
    for (int i = 0; i < 900 * per_ms; i++)
        in_storm += shed_count(shed, start_ms + (uint64_t)(i / per_ms));
    return in_storm;
}

static void test_a_storm_takes_both_a_rate_and_a_refusal(void **state) {
    (void)state;
    struct shed shed = {0};
    assert_int_equal(arrive(&shed, 1000, 10), 0);
    shed_learn(&shed, FOLDER, "w", 1, 3000);
    assert_int_equal(arrive(&shed, 3000, 2), 0);
    shed_learn(&shed, FOLDER, "w", 1, 5000);
    assert_in_range(arrive(&shed, 5000, 10), 9000 - 330, 9000 - 256);
    shed_learn(&shed, FOLDER, "w", 1, 6000);
    assert_false(shed_count(&shed, 6100));
}

static bool look(struct glance *glance, const char *text) {
    memcpy(glance->text, text, strlen(text));
    return glance_read(glance, strlen(text));
}

static void test_a_glance_passes_only_a_whole_post_with_a_length(void **state) {
    (void)state;
    struct glance glance;
    const char *head = LINE "Inference-Header-Content-Length: 9\r\ncontent-length:  200000\r\n\r\n";
    assert_true(look(&glance, head));
    assert_int_equal(glance.head_bytes, strlen(head));
    assert_int_equal(glance.body_bytes, 200000);
    const char *others[] = {
        LINE "Content-Length: 200000\r\n",
        LINE "Content-Length: 200000x\r\n\r\n",
        LINE "Content-Length: 18446744073709751616\r\n\r\n",
        LINE "Transfer-Encoding: chunked\r\n\r\nContent-Length: 200000\r\n\r\n",
        "GET /health HTTP/1.1\r\nContent-Length: 200000\r\n\r\n",
    };
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_false(look(&glance, others[i]));
}

static void test_a_lesson_is_about_one_matrix_until_it_expires_or_makes_way(void **state) {
    (void)state;
    struct shed shed = {0};
    struct glance glance, wider;
    assert_true(look(&glance, LINE "Content-Length: 200000\r\n\r\n"));
    assert_true(look(&wider, "POST " FOLDER "wide/infer HTTP/1.1\r\nContent-Length: 200000\r\n\r\n"));
    shed_learn(&shed, FOLDER, "w", 1, 0);
    shed_learn(&shed, FOLDER, "w", 15, 0);
    assert_true(shed_recall(&shed, &glance, 0)->growth == 1);
    assert_null(shed_recall(&shed, &wider, 0));
    assert_null(shed_recall(&shed, &glance, 1000));
    for (uint64_t i = 1; i <= SHED_LESSONS; i++) {
        assert_non_null(shed_recall(&shed, &glance, 999));
        char name[] = {(char)('a' + i), '\0'};
        shed_learn(&shed, FOLDER, name, 1, i);
        shed_learn(&shed, FOLDER, name, 2, i);
    }
    assert_null(shed_recall(&shed, &glance, 999));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_storm_takes_both_a_rate_and_a_refusal),
        cmocka_unit_test(test_a_glance_passes_only_a_whole_post_with_a_length),
        cmocka_unit_test(test_a_lesson_is_about_one_matrix_until_it_expires_or_makes_way),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

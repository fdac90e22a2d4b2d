/* A remembered header must give what parsing gives, whatever line follows it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/front/socket/line_memo.h"

/* Each # takes one of `numbers`. */
static const char *const patterns[] = {
    ("{\"id\":#,\"op\":\"gemm\",\"shape\":[1,8],\"dtype\":\"f16\",\"in\":{\"region\":#,\"offset\":#},\"out\":"
     "{"
     "\"region\":#,\"offset\":#}}"),
    "{\"op\": \"gemm\", \"out\": {\"offset\": #, \"size\": #, \"region\": #}, \"id\": #}",
    "{\"op\":\"free\",\"region\":#,\"id\":\"#\"}",
    "{\"op\":\"gemm\",\"matrix\":\"id\",\"top_k\":#,\"label\":\"{in:#}\",\"id\":#}",
    "{\"op\":\"gemm\",\"label\":\"\\\"id\\\":#,\",\"\\u0069n\":{\"region\":#}}",
};
static const char *const numbers[] = {
    "0",   "7",  "4096", "999999999999999", "9999999999999999", "9223372036854775808", "-1", "01", "1.0",
    "1e3", "5 ", ""};

static size_t fill_in(char *text, const char *pattern, uint32_t *seed) {
    char *end = text;
    for (; *pattern != '\0'; pattern++) {
        *seed = *seed * 1664525 + 1013904223;
        size_t choices = (*seed >> 28) == 0 ? COUNT_OF(numbers) : 4;
        if (*pattern == '#')
            end = stpcpy(end, numbers[(*seed >> 8) % choices]);
        else
            *end++ = *pattern;
    }
    return (size_t)(end - text);
}

static void test_it_agrees_with_the_parser(void **state) {
    (void)state;
    struct budget budget = {.memory_bytes = 1 << 20};
    struct line_memo memo = {0};
    uint32_t seed = 1;
    for (size_t i = 0; i < 10000; i++) {
        char text[512];
        size_t bytes = fill_in(text, patterns[i / 50 % COUNT_OF(patterns)], &seed);
        struct line wanted, got;
        line_parse(&wanted, text, bytes, &budget);
        line_memo_parse(&memo, &got, text, bytes, &budget);
        assert_int_equal(got.verdict, wanted.verdict);
        assert_int_equal(got.frame.given, wanted.frame.given);
        assert_int_equal(got.frame.id.number, wanted.frame.id.number);
        assert_int_equal(got.frame.region, wanted.frame.region);
        assert_int_equal(got.frame.top_k, wanted.frame.top_k);
        assert_string_equal(got.frame.id.text, wanted.frame.id.text);
        assert_string_equal(got.frame.label, wanted.frame.label);
        assert_memory_equal(&got.frame.in, &wanted.frame.in, sizeof got.frame.in);
        assert_memory_equal(&got.frame.out, &wanted.frame.out, sizeof got.frame.out);
    }
}

static void test_new_offsets_need_no_parsing(void **state) {
    (void)state;
    const char *first =
        "{\"id\":9,\"op\":\"gemm\",\"in\":{\"region\":1,\"offset\":0},\"out\":{\"region\":1,\"offset\":64}}";
    const char *next = "{\"id\":10,\"op\":\"gemm\",\"in\":{\"region\":2,\"offset\":128},\"out\":{\"region\":"
                       "3,\"offset\":0}}";
    struct budget budget = {.memory_bytes = 1 << 20};
    struct line_memo memo = {0};
    struct line line;
    line_memo_parse(&memo, &line, first, strlen(first), &budget);
    line_memo_parse(&memo, &line, next, strlen(next), &budget);
    assert_memory_equal(memo.text, first, strlen(first));
    assert_int_equal(line.frame.in.offset, 128);
    assert_int_equal(line.frame.out.region, 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_it_agrees_with_the_parser),
                                       cmocka_unit_test(test_new_offsets_need_no_parsing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* A remembered header must give what parsing gives, whatever line follows it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/front/socket/header.h"

/* Each # takes one of `numbers`. */
static const char *const patterns[] = {
    ("{\"id\":#,\"op\":\"gemm\",\"shape\":[1,8],\"dtype\":\"f16\",\"in\":{\"region\":#,\"offset\":#},\"out\":"
     "{"
     "\"region\":#,\"offset\":#}}"),
    "{\"op\": \"gemm\", \"shape\": [0, 8], \"dtype\": \"f16\", \"out\": {\"offset\": #, \"size\": #, "
    "\"region\": #}, \"id\": #}",
    "{\"op\":\"free\",\"region\":#,\"id\":\"#\"}",
    "{\"op\":\"gemm\",\"shape\":[0,8],\"dtype\":\"f16\",\"matrix\":\"id\",\"top_k\":#,\"label\":\"{in:#}\","
    "\"id\":#}",
    "{\"op\":\"gemm\",\"shape\":[0,8],\"dtype\":\"f16\",\"label\":\"\\\"id\\\":#,\",\"\\u0069n\":{\"region\":"
    "#}}",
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

/* Returns the outcome; STATUS_BAD_FRAME is the one that loses the next frame. */
static enum status parse(const char *text, size_t bytes, struct header_memo *memo, struct frame *frame) {
    struct exchange exchange = {0};
    bool found = header_parse(&exchange, text, bytes, memo);
    assert_int_equal(found, exchange.error.status != STATUS_BAD_FRAME);
    free(exchange.task);
    *frame = exchange.frame;
    return exchange.error.status;
}

static void test_it_agrees_with_the_parser(void **state) {
    (void)state;
    struct header_memo memo = {0};
    uint32_t seed = 1;
    for (size_t i = 0; i < 10000; i++) {
        char text[512];
        size_t bytes = fill_in(text, patterns[i / 50 % COUNT_OF(patterns)], &seed);
        struct frame wanted, got;
        assert_int_equal(parse(text, bytes, &memo, &got), parse(text, bytes, NULL, &wanted));
        assert_int_equal(got.given, wanted.given);
        assert_int_equal(got.id.number, wanted.id.number);
        assert_int_equal(got.region, wanted.region);
        assert_int_equal(got.top_k, wanted.top_k);
        assert_string_equal(got.id.text, wanted.id.text);
        assert_string_equal(got.label, wanted.label);
        assert_memory_equal(&got.in, &wanted.in, sizeof got.in);
        assert_memory_equal(&got.out, &wanted.out, sizeof got.out);
    }
}

static void test_new_offsets_need_no_parsing(void **state) {
    (void)state;
    const char *first = "{\"id\":9,\"op\":\"gemm\",\"shape\":[1,8],\"dtype\":\"f16\",\"in\":{\"region\":1,"
                        "\"offset\":0},\"out\":{\"region\":1,\"offset\":64}}";
    const char *next = "{\"id\":10,\"op\":\"gemm\",\"shape\":[1,8],\"dtype\":\"f16\",\"in\":{\"region\":2,"
                       "\"offset\":128},\"out\":{\"region\":"
                       "3,\"offset\":0}}";
    struct header_memo memo = {0};
    struct frame frame;
    assert_int_equal(parse(first, strlen(first), &memo, &frame), STATUS_OK);
    assert_int_equal(parse(next, strlen(next), &memo, &frame), STATUS_OK);
    assert_memory_equal(memo.text, first, strlen(first));
    assert_int_equal(frame.in.offset, 128);
    assert_int_equal(frame.out.region, 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_it_agrees_with_the_parser),
                                       cmocka_unit_test(test_new_offsets_need_no_parsing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The library's own reading and writing of JSON, with jansson as the judge. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <jansson.h>

#include "clients/c/message.h"

static const char *const pieces[] = {"a",
                                     "\"",
                                     "\\",
                                     "\n",
                                     "\x01",
                                     "/",
                                     "}",
                                     "]",
                                     ",",
                                     ":",
                                     " ",
                                     "\\u0041",
                                     "\xc3\xa9",
                                     "\xe2\x82\xac",
                                     "\xf0\x9f\x99\x82"};

static void make_text(char text[static 128], unsigned *seed) {
    char *end = text;
    *end = '\0';
    for (int count = rand_r(seed) % 12; count > 0; count--)
        end = stpcpy(end, pieces[(size_t)rand_r(seed) % COUNT_OF(pieces)]);
}

static struct scan scan_of(const char *text) {
    return (struct scan){text, text + strlen(text)};
}

static void reads_what_jansson_writes(void **state) {
    (void)state;
    static const size_t styles[] = {JSON_COMPACT, JSON_INDENT(2), JSON_ENSURE_ASCII | JSON_ESCAPE_SLASH};
    unsigned seed = 1;
    for (json_int_t round = 0; round < 900; round++) {
        char text[128], decoded[128];
        make_text(text, &seed);
        json_t *reply =
            json_pack("{s:{s:[s,{s:i}],s:s},s:s,s:[I,I],s:b}", "new", "shape", text, "ok", 0, "label",
                      "inner", "label", text, "shape", round, (json_int_t)INT64_MAX, "ok", 1);
        char *line = json_dumps(reply, styles[round % 3]);
        uint64_t rows, columns;
        assert_int_equal(message_status(scan_of(line)), MMD_OK);
        assert_true(message_shape(scan_member(scan_of(line), "shape"), &rows, &columns));
        assert_true(rows == (uint64_t)round && columns == INT64_MAX);
        scan_text(scan_member(scan_of(line), "label"), decoded, sizeof decoded);
        assert_string_equal(decoded, text);
        assert_false(scan_found(scan_member(scan_of(line), "labe")));

        scan_text(scan_member(scan_of(line), "label"), decoded, 1 + (size_t)round % 9);
        assert_int_equal(message_check_text(decoded, 1 + (size_t)round % 9, "cut"), MMD_OK);
        free(line);
        json_decref(reply);
    }
}

static void jansson_reads_the_longest_request(void **state) {
    (void)state;
    char name[MMD_NAME_BYTES] = "", label[MMD_LABEL_BYTES] = "";
    memset(name, '\n', sizeof name - 1);
    memset(label, '"', sizeof label - 1);
    struct message message;
    message_begin(&message, "gemm");
    message_add_text(&message, "matrix", name);
    message_add_text(&message, "label", label);
    message_add_shape(&message, UINT32_MAX, UINT32_MAX);
    message_add_version(&message, 0xf1);
    message_add_range(&message, "in", INT64_MAX, INT64_MAX, INT64_MAX);
    message_add_range(&message, "out", INT64_MAX, INT64_MAX, INT64_MAX);
    static const char *const others[] = {"dtype", "out_dtype", "top_k", "reduce", "timeout_us", "bytes"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        message_add_count(&message, others[i], UINT64_MAX);
    message_end(&message);

    assert_ptr_equal(memchr(message.text, '\n', message.bytes), message.text + message.bytes - 1);
    json_t *request = json_loadb(message.text, message.bytes, JSON_REJECT_DUPLICATES, NULL);
    assert_string_equal(json_string_value(json_object_get(request, "matrix")), name);
    assert_string_equal(json_string_value(json_object_get(request, "label")), label);
    assert_string_equal(json_string_value(json_object_get(request, "version")), "00000000000000f1");
    json_decref(request);
}

static void passes_exactly_the_text_that_jansson_takes(void **state) {
    (void)state;
    static const unsigned char edges[] = {'a',  0x80, 0x8f, 0x90, 0x9f, 0xa0, 0xbf, 0xc1,
                                          0xc2, 0xe0, 0xed, 0xef, 0xf0, 0xf4, 0xf5, 0};
    for (unsigned code = 0; code < 1 << 16; code++) {
        char text[5] = "";
        for (int i = 0; i < 4; i++)
            text[i] = (char)edges[code >> 4 * i & 15];
        json_t *string = json_string(text);
        assert_int_equal(message_check_text(text, sizeof text, "text") == MMD_OK, string != NULL);
        json_decref(string);
    }
}

static void judges_an_unknown_code_by_retry(void **state) {
    (void)state;
    assert_int_equal(message_status(scan_of("{\"ok\":false,\"error\":{\"code\":\"timeout\"}}")), MMD_TIMEOUT);
    assert_int_equal(message_status(scan_of("{\"ok\":false,\"error\":{\"code\":\"new\"}}")), MMD_OTHER);
    assert_int_equal(message_status(scan_of("{\"error\":{\"code\":\"new\",\"retry\":true}}")),
                     MMD_OTHER_RETRY);
    assert_int_equal(message_status(scan_of("HTTP/1.1 400 Bad Request")), MMD_PROTOCOL);
    uint64_t count;
    assert_false(scan_count(scan_of("18446744073709551616"), &count));
    assert_false(scan_count(scan_of("-1"), &count));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_what_jansson_writes),
        cmocka_unit_test(jansson_reads_the_longest_request),
        cmocka_unit_test(passes_exactly_the_text_that_jansson_takes),
        cmocka_unit_test(judges_an_unknown_code_by_retry),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "daemon/support/log.h"

static char logged[1 << 16];

static void capture(void (*log_something)(void)) {
    FILE *file = tmpfile();
    int saved = dup(STDERR_FILENO);
    dup2(fileno(file), STDERR_FILENO);
    log_something();
    dup2(saved, STDERR_FILENO);
    close(saved);
    rewind(file);
    logged[fread(logged, 1, sizeof logged - 1, file)] = '\0';
    fclose(file);
}

static size_t occurrences(const char *text) {
    size_t count = 0;
    for (const char *at = logged; (at = strstr(at, text)) != NULL; at++)
        count++;
    return count;
}

static void escapes_what_could_forge_a_line(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"caf\xc3\xa9 \xf0\x9f\x99\x82", "caf\xc3\xa9 \xf0\x9f\x99\x82"},
        {"a\n<3>b\r\x1b[2J\x7f", "a\\n<3>b\\x0d\\x1b[2J\\x7f"},
        {"cut \xe2\x82", "cut \\xe2\\x82"},
        {"\xc0\xaf \xed\xa0\x80 \xf4\x90\x80\x80", "\\xc0\\xaf \\xed\\xa0\\x80 \\xf4\\x90\\x80\\x80"},
        {"\xc2\x85 \xe2\x80\xa8", "\\xc2\\x85 \\xe2\\x80\\xa8"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char escaped[64];
        assert_int_equal(log_escape(cases[i][0], escaped, sizeof escaped), strlen(cases[i][1]));
        assert_string_equal(escaped, cases[i][1]);
    }
}

static void cuts_between_characters(void **state) {
    (void)state;
    char escaped[4];
    assert_int_equal(log_escape("ab\xc3\xa9", escaped, sizeof escaped), 2);
    assert_string_equal(escaped, "ab");
}

static void log_a_flood(void) {
    for (int i = 0; i < 3 * LOG_BURST; i++) {
        log_line(LEVEL_ERROR, "flood %d", i);
        log_line(LEVEL_INFO, "news %d", i);
        log_line(LEVEL_DEBUG, "detail %d", i);
    }
    log_line(LEVEL_ERROR, "another");
}

static void limits_repeated_errors_alone(void **state) {
    (void)state;
    capture(log_a_flood);
    assert_int_equal(occurrences("matmuld: error: flood"), LOG_BURST);
    assert_int_equal(occurrences("left out"), 1);
    assert_int_equal(occurrences("matmuld: news"), 3 * LOG_BURST);
    assert_int_equal(occurrences("detail"), 0);
    assert_int_equal(occurrences("another"), 1);
}

static void log_too_much(void) {
    log_line(LEVEL_INFO, "%9000s", "end");
    log_last("a mistake\nx + y\n    ^");
}

static void keeps_lines_whole(void **state) {
    (void)state;
    capture(log_too_much);
    assert_string_equal(strchr(logged, '\n'), "\nmatmuld: error: a mistake\n  x + y\n      ^\n");
}

static void goes_on_while_nothing_reads(void **state) {
    (void)state;
    enum { LINES = 3000 };
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_true(fcntl(ends[1], F_SETPIPE_SZ, 8192) > 0);
    int saved = dup(STDERR_FILENO);
    dup2(ends[1], STDERR_FILENO);
    alarm(60);
    for (int i = 0; i < LINES; i++)
        log_line(LEVEL_INFO, "news %40d", i);
    ssize_t bytes = read(ends[0], logged, sizeof logged - 1);
    log_line(LEVEL_INFO, "the reader is back");
    bytes += read(ends[0], logged + bytes, sizeof logged - 1 - (size_t)bytes);
    alarm(0);
    dup2(saved, STDERR_FILENO);
    close(saved);
    close(ends[0]);
    close(ends[1]);
    logged[bytes] = '\0';

    char wanted[200];
    snprintf(wanted, sizeof wanted,
             "warning: %zu lines were lost while nothing read standard error\nmatmuld: the reader is back\n",
             LINES - occurrences("news"));
    assert_int_equal(occurrences(wanted), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(escapes_what_could_forge_a_line), cmocka_unit_test(cuts_between_characters),
        cmocka_unit_test(limits_repeated_errors_alone),    cmocka_unit_test(keeps_lines_whole),
        cmocka_unit_test(goes_on_while_nothing_reads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Parsed JSON stays within the bound that is reserved for it. */
#include <malloc.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>

#include <cmocka.h>

#include "daemon/front/json/document.h"

enum {
    ITEMS = 16385,
    SLACK_BYTES = 256 << 10
}; /* lists have just doubled; an arena's last block is part used */

static size_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* Each item may hold its number. */
static void check_bound(const char *open, const char *item, const char *close) {
    static char text[ITEMS * 64];
    size_t bytes = (size_t)sprintf(text, "{\"a\":%s", open);
    for (int i = 0; i < ITEMS; i++)
        bytes += (size_t)sprintf(text + bytes, item, i);
    bytes += (size_t)sprintf(text + bytes, "%s}", close);

    struct document document;
    struct error error;
    size_t before = heap_bytes();
    assert_true(document_parse(&document, text, bytes, true, &error));
    assert_in_range(heap_bytes() - before, 0, document_bound(text, bytes) + SLACK_BYTES);
    document_release(&document);
}

static void test_the_bound_holds_for_every_kind_of_value(void **state) {
    (void)state;
    static const char *const items[] = {"1,", "%d.5,", "[],", "[1],", "{},", "{\"\":{}},", "\"\",", "NaN,"};
    for (size_t i = 0; i < COUNT_OF(items); i++)
        check_bound("[", items[i], "0]");
    check_bound("{", "\"%d\":0,", "\"\":0}");
    check_bound("\"", "a string that goes on and on and on and on, ", "\"");
    check_bound("{\"", "a key that goes on and on and on and on and on ", "\":0}");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_the_bound_holds_for_every_kind_of_value)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

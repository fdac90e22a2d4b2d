/* The budget, the slabs' page map, and parsing under the budget. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "daemon/front/json/document.h"
#include "daemon/front/memory/page_map.h"

static void test_regions_count_against_both_limits(void **state) {
    (void)state;
    struct budget budget;
    struct error error;
    budget_init(&budget, 100, 60);
    assert_false(budget_take(&budget, BUDGET_REGIONS, 61, &error));
    assert_int_equal(error.status, STATUS_TOO_LARGE);
    assert_non_null(strstr(error.message, "limits.region_bytes"));

    assert_true(budget_take(&budget, BUDGET_BUFFERS, 50, &error));
    assert_false(budget_take(&budget, BUDGET_REGIONS, 51, &error));
    assert_int_equal(error.status, STATUS_OVERLOADED);
    assert_true(budget_take(&budget, BUDGET_REGIONS, 50, &error));
    assert_false(budget_take(&budget, BUDGET_BUFFERS, 1, &error));
    assert_true(budget_take(&budget, BUDGET_RESERVE, 1000, &error));

    budget_give(&budget, BUDGET_REGIONS, 50);
    assert_int_equal(budget.used_bytes, 50);
    assert_int_equal(budget.region_used_bytes, 0);
}

enum { PAGES = 333, RUNS = 24 };

static size_t lowest_free_run(const bool *used, size_t count) {
    for (size_t page = 0, length = 0; page < PAGES; page++) {
        length = used[page] ? 0 : length + 1;
        if (length == count)
            return page + 1 - count;
    }
    return PAGES;
}

static void test_the_page_map_agrees_with_a_plain_search(void **state) {
    (void)state;
    uint64_t words[(PAGES + 63) / 64] = {0}, random = 1;
    bool used[PAGES] = {0};
    size_t firsts[RUNS] = {0}, counts[RUNS] = {0};
    for (int step = 0; step < 20000; step++) {
        random = random * 6364136223846793005U + 1442695040888963407U;
        size_t run = (random >> 33) % RUNS;
        page_map_give(words, firsts[run], counts[run]);
        memset(&used[firsts[run]], false, counts[run]);

        size_t count = 1 + (random >> 45) % (step % 4 == 0 ? 140 : 20);
        size_t expected = lowest_free_run(used, count);
        counts[run] = page_map_take(words, PAGES, count, &firsts[run]) ? count : 0;
        assert_int_equal(counts[run] != 0 ? firsts[run] : PAGES, expected);
        memset(&used[firsts[run]], true, counts[run]);
    }
}

/* The long number and string matter: jansson does not check the allocations that hold a token. */
static void test_parsing_fails_cleanly_wherever_the_budget_ends(void **state) {
    (void)state;
    static char text[120000];
    char *end = stpcpy(text, "{\"a\":[");
    for (int i = 0; i < 300; i++)
        end = stpcpy(end, "[1,2.5,\"a string of some length\",{\"key\":[]}],");
    end = stpcpy(end, "0.");
    end = (char *)memset(end, '1', 60000) + 60000;
    end = stpcpy(end, ",\"");
    end = (char *)memset(end, 'x', 40000) + 40000;
    end = stpcpy(end, "\"]}");

    size_t refusals = 0;
    for (uint64_t free_bytes = 0;; free_bytes += 2048) {
        struct budget budget = {.memory_bytes = 1 << 30, .used_bytes = (1 << 30) - free_bytes};
        struct document document;
        struct error error;
        bool parsed = document_parse(&document, text, (size_t)(end - text), &budget, &error);
        if (parsed)
            assert_int_equal(json_string_length(json_array_get(json_object_get(document.root, "a"), 301)),
                             40000);
        document_release(&document);
        assert_int_equal(budget.used_bytes, (1 << 30) - free_bytes);
        if (parsed)
            break;
        assert_int_equal(error.status, STATUS_OVERLOADED);
        refusals++;
    }
    assert_true(refusals > 50);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_regions_count_against_both_limits),
        cmocka_unit_test(test_the_page_map_agrees_with_a_plain_search),
        cmocka_unit_test(test_parsing_fails_cleanly_wherever_the_budget_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The input is a search's `where`. Its tests must keep the rules that the devices rely on without checking.
 */
#include "daemon/table/where.h"
#include "tests/fuzz/fuzz.h"

static void require_well_formed(const struct search_filter *program, uint32_t attribute_count) {
    REQUIRE(program->test_count >= 1 && program->test_count <= FILTER_TESTS_MAX);
    for (uint32_t i = 0; i < program->test_count; i++) {
        const struct filter_test *test = &program->tests[i];
        const uint16_t exits[] = {test->if_inside, test->if_outside, test->if_null};
        for (size_t j = 0; j < COUNT_OF(exits); j++)
            REQUIRE(exits[j] >= FILTER_PASS || (exits[j] > i && exits[j] < program->test_count));
        REQUIRE(test->column == FILTER_ID || test->column < attribute_count);
        REQUIRE(test->first_value + test->value_count <= program->value_count);
        for (uint32_t j = test->first_value + 1; j < test->first_value + test->value_count; j++)
            REQUIRE(program->values[j - 1] < program->values[j]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const struct definition definition = {
        .attribute_count = 4,
        .attributes = {
            {"n", ATTRIBUTE_INT}, {"x", ATTRIBUTE_FLOAT}, {"s", ATTRIBUTE_STR}, {"b", ATTRIBUTE_BOOL}}};
    json_t *params = json_loads("{\"p\":1.5,\"q\":[2,1,2.5],\"t\":[\"a\"],\"u\":null}", 0, NULL);
    struct dictionary dictionary = {PTHREAD_MUTEX_INITIALIZER, NULL};
    struct filter filter = {.dictionary = &dictionary};
    struct error error = {0};
    char *text = fuzz_text(data, size);
    if (where_parse(text, params, &definition, &filter, &error))
        require_well_formed(&filter.program, definition.attribute_count);
    else
        fuzz_require_explained(&error);
    filter_free(&filter);
    REQUIRE(dictionary.root == NULL);
    free(text);
    json_decref(params);
    return 0;
}

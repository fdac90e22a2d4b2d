/* libmatmuld's table calls, against the daemon at $MATMULD_SOCKET. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "clients/c/matmuld.h"

#define OK(call) assert_string_equal((call) == MMD_OK ? "" : mmd_last_error(), "")

static const int64_t ids[] = {5, INT64_MAX, 0};
static const float vectors[] = {1, 0, 2, 0, 3, 0}, query[] = {1, 0};
static const mmd_column columns[] = {
    {"n", MMD_INT, (const int64_t[]){INT64_MIN, 0, 7}, (const uint8_t[]){1, 0, 1}},
    {"x", MMD_FLOAT, (const double[]){0.1, -INFINITY, 2}, NULL},
    {"s", MMD_STR, (const char *const[]){"\"é\\\n", "", NULL}, (const uint8_t[]){1, 1, 0}},
    {"b", MMD_BOOL, (const uint8_t[]){1, 0, 1}, NULL},
};
static const mmd_payload payloads[] = {{"a\0b", 3}, {NULL, 0}, {"", 0}};
static const mmd_rows all_rows = {sizeof all_rows, MMD_F32, 2,        3,    ids, vectors,
                                  columns,         4,       payloads, NULL, 0};

static int set_up(void **state) {
    mmd_client *client = NULL;
    OK(mmd_connect(&(mmd_options){.size = sizeof(mmd_options), .spin_us = MMD_SPIN_NEVER}, &client));
    OK(mmd_table_create(client, &(mmd_table){sizeof(mmd_table), .name = "c", .dim = 2, .attributes = columns,
                                             .attribute_count = 4}));
    OK(mmd_table_upsert(client, "c", &all_rows));
    *state = client;
    return 0;
}

static int tear_down(void **state) {
    OK(mmd_table_drop(*state, "c"));
    mmd_close(*state);
    return 0;
}

static void rows_come_back_as_they_went_in(void **state) {
    mmd_rows rows = {.size = sizeof rows};
    OK(mmd_table_get(*state, "c", (const int64_t[]){5, INT64_MAX, 0, 1}, 4, &rows));
    assert_memory_equal(rows.found, "\1\1\1\0", 4);
    assert_true(rows.dim == 2 && rows.dtype == MMD_F32 && rows.attribute_count == 4);
    assert_memory_equal(rows.vectors, vectors, sizeof vectors);
    assert_memory_equal(rows.attributes[0].values, columns[0].values, 3 * sizeof(int64_t));
    assert_memory_equal(rows.attributes[0].present, "\1\0\1\0", 4);
    assert_memory_equal(rows.attributes[1].values, columns[1].values, 3 * sizeof(double));
    const char *const *texts = rows.attributes[2].values;
    assert_true(strcmp(texts[0], "\"é\\\n") == 0 && strcmp(texts[1], "") == 0 && texts[2] == NULL);
    assert_memory_equal(rows.attributes[3].values, "\1\0\1", 3);
    assert_true(rows.payloads[0].bytes == 3 && rows.payloads[1].data == NULL &&
                rows.payloads[2].data != NULL);
    assert_memory_equal(rows.payloads[0].data, "a\0b", 3);

    mmd_table table = {.size = sizeof table};
    OK(mmd_table_describe(*state, "c", &table));
    assert_true(table.rows == 3 && table.metric == MMD_DOT && table.attributes[2].type == MMD_STR);
    table.flags = MMD_EXIST_OK;
    OK(mmd_table_create(*state, &table));
    const char *json = NULL;
    OK(mmd_tables(*state, &json));
    assert_non_null(strstr(json, "\"name\":\"c\""));
}

static void searches_are_collected_in_order(void **state) {
    struct {
        int64_t ids[2];
        float scores[2];
    } results[4];
    static int64_t many[1000] = {5};
    mmd_search_request plain = {sizeof plain,     .table = "c", .m = 1,          .dim = 2,
                                .dtype = MMD_F32, .k = 2,       .queries = query};
    mmd_search_request searches[] = {plain, plain, plain, plain};
    searches[1].where = "s in @s and x < @x";
    searches[1].params =
        (const mmd_param[]){{"s", MMD_STR, 1, columns[2].values, 2}, {"x", MMD_FLOAT, 0, &(double){0.1}, 0}};
    searches[1].param_count = 2;
    searches[2].flags = MMD_ONLY;
    searches[2].only = many;
    searches[2].only_count = 1000;
    searches[3].flags = MMD_THRESHOLD;
    searches[3].threshold = 2;
    searches[3].exclude = &ids[2];
    searches[3].exclude_count = 1;
    for (size_t i = 0; i < 4; i++) {
        searches[i].results = &results[i];
        searches[i].tag = i;
        OK(mmd_search_submit(*state, &searches[i]));
    }
    const int64_t wanted[][2] = {{0, INT64_MAX}, {INT64_MAX, -1}, {0, 5}, {INT64_MAX, -1}};
    for (size_t i = 0; i < 4; i++) {
        mmd_result result = {.size = sizeof result};
        OK(mmd_wait(*state, &result, MMD_FOREVER));
        assert_true(result.tag == i && result.bytes == sizeof results[i]);
        assert_memory_equal(results[i].ids, wanted[i], sizeof wanted[i]);
    }
    assert_true(results[2].scores[0] == 3 && results[2].scores[1] == 1 && results[3].scores[1] == -INFINITY);
    searches[3].flags = 0;
    assert_int_equal(mmd_search(*state, &searches[3], MMD_FOREVER), MMD_INVALID);
}

static void imports_deletes_and_backups(void **state) {
    mmd_rows rows = {sizeof rows, MMD_F32, 2, 2, (const int64_t[]){8, 9}, .vectors = vectors};
    int64_t found[4];
    size_t count = 0;
    uint64_t removed = 0;
    OK(mmd_table_import_begin(*state, "c", &rows.import_id));
    OK(mmd_table_upsert(*state, "c", &rows));
    OK(mmd_table_ids(*state, "c", 1, found, 4, &count));
    assert_true(count == 2 && found[0] == 5 && found[1] == INT64_MAX);
    OK(mmd_table_import_end(*state, "c", rows.import_id, MMD_IMPORT_REPLACE));
    OK(mmd_table_delete(*state, "c", (const int64_t[]){5, 8}, 2, &removed));
    OK(mmd_table_ids(*state, "c", 0, found, 4, &count));
    assert_true(removed == 1 && count == 1 && found[0] == 9);

    int fd = -1;
    char magic[16];
    OK(mmd_table_backup(*state, "c", &fd));
    assert_int_equal(read(fd, magic, sizeof magic), sizeof magic);
    assert_string_equal(magic, "SQLite format 3");
    close(fd);

    rows = all_rows;
    rows.attributes = &(mmd_column){"x", MMD_FLOAT, (const double[]){0, NAN, 0}, NULL};
    rows.attribute_count = 1;
    assert_int_equal(mmd_table_upsert(*state, "c", &rows), MMD_INVALID);
    assert_string_equal(mmd_last_error(), "row 1: x is NaN");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(rows_come_back_as_they_went_in, set_up, tear_down),
        cmocka_unit_test_setup_teardown(searches_are_collected_in_order, set_up, tear_down),
        cmocka_unit_test_setup_teardown(imports_deletes_and_backups, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

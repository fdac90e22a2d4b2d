/* The registry, and the stats that it keeps by name. */
#include <pthread.h>

#include "tests/unit/core_support.h"

static struct registry *registry;
static struct error error;

static int set_up(void **state) {
    (void)state;
    registry = registry_create();
    return registry == NULL;
}

static int tear_down(void **state) {
    (void)state;
    registry_destroy(registry);
    return 0;
}

static void publish(struct matrix *matrix) {
    assert_true(registry_publish(registry, &matrix, matrix != NULL, NULL, &error));
}

static void the_fallback_is_the_default_or_the_only_matrix(void **state) {
    (void)state;
    struct matrix a = test_matrix("a", 1, 1, DTYPE_F16);
    struct matrix b = test_matrix("b", 1, 1, DTYPE_F16);
    struct matrix *both[] = {&b, &a};
    struct registry_view view = {.registry = registry};
    assert_null(catalog_find(registry_view_catalog(&view), "a"));
    publish(&a);
    assert_ptr_equal(registry_view_catalog(&view)->fallback, &a);
    assert_true(registry_publish(registry, both, 2, NULL, &error));
    assert_null(registry_view_catalog(&view)->fallback);
    assert_ptr_equal(catalog_find(registry_view_catalog(&view), "b"), &b);
    assert_true(registry_publish(registry, both, 2, "b", &error));
    assert_false(registry_publish(registry, both, 2, "c", &error));
    assert_error(&error, STATUS_BAD_REQUEST, "default_matrix is \"c\"");
    assert_ptr_equal(registry_view_catalog(&view)->fallback, &b);
    registry_view_close(&view);
    publish(NULL);
    assert_int_equal(a.references + b.references, 0);
}

static void a_replaced_matrix_lives_until_its_last_user_lets_go(void **state) {
    (void)state;
    struct matrix old = test_matrix("w", 1, 1, DTYPE_F16);
    struct matrix new = test_matrix("w", 2, 1, DTYPE_F16);
    struct registry_view view = {.registry = registry};
    publish(&old);
    const struct catalog *catalog = registry_view_catalog(&view);
    publish(&new);
    assert_ptr_equal(old.model, new.model);
    assert_int_equal(catalog_find(catalog, "w")->n, 1);
    matrix_retain(&old);
    assert_ptr_equal(catalog_find(registry_view_catalog(&view), "w"), &new);
    assert_int_equal(old.n, 1);
    matrix_release(&old);
    assert_int_equal(old.n, 0);
    registry_view_close(&view);
    publish(NULL);
}

enum { VERSIONS = 300 };

static void *read_until_last_version(void *argument) {
    bool *sound = argument;
    struct registry_view view = {.registry = registry};
    for (uint32_t seen = 1; seen < VERSIONS && *sound;) {
        uint32_t n = registry_view_catalog(&view)->fallback->n;
        *sound = n >= seen;
        seen = n;
    }
    registry_view_close(&view);
    return NULL;
}

static void a_reader_never_sees_a_released_or_older_matrix(void **state) {
    (void)state;
    static struct matrix versions[VERSIONS];
    bool sound = true;
    pthread_t reader;
    for (uint32_t i = 0; i < VERSIONS; i++) {
        versions[i] = test_matrix("w", i + 1, 1, DTYPE_F16);
        publish(&versions[i]);
        if (i == 0)
            assert_int_equal(pthread_create(&reader, NULL, read_until_last_version, &sound), 0);
    }
    pthread_join(reader, NULL);
    assert_true(sound);
    for (uint32_t i = 0; i + 1 < VERSIONS; i++)
        assert_int_equal(versions[i].n, 0);
}

static void totals_and_buckets_add_up(void **state) {
    (void)state;
    struct stats *stats = registry_stats(registry);
    struct matrix_stats *a = stats_entry(stats, "a");
    struct matrix_stats *b = stats_entry(stats, "b");
    stats_record_result(a, 3, 1000, 50);
    stats_record_result(b, 4, 1001, 60);
    stats_record_error(a, STATUS_TIMEOUT);
    stats_count_refusal(b, STATUS_TIMEOUT);
    stats_record_batch(a, 8, UINT64_MAX / 4);
    stats_record_batch(b, 9, 0);

    struct stats_report total;
    stats_read_total(stats, &total);
    assert_int_equal(total.requests, 3);
    assert_int_equal(total.succeeded, 2);
    assert_int_equal(total.rows, 7);
    assert_int_equal(total.request_ns, 2111);
    assert_int_equal(total.errors_by_code[STATUS_TIMEOUT], 2);
    assert_int_equal(total.batches, 2);
    assert_int_equal(total.largest_batch_rows, 9);
    assert_memory_equal(total.queue_time.buckets, ((uint64_t[]){1, 1, 0}), 3 * sizeof(uint64_t));
    assert_memory_equal(total.batch_rows.buckets, ((uint64_t[]){0, 0, 0, 1, 1}), 5 * sizeof(uint64_t));
    assert_int_equal(total.device_time.buckets[HISTOGRAM_BUCKETS - 1], 1);
}

static void names_past_the_limit_share_the_empty_one(void **state) {
    (void)state;
    struct stats *stats = registry_stats(registry);
    for (int i = 0; i < STATS_NAMES_MAX; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        assert_ptr_not_equal(stats_entry(stats, name), stats_entry(stats, NULL));
    }
    assert_ptr_equal(stats_entry(stats, "one more"), stats_entry(stats, NULL));
    assert_int_equal(stats_count(stats), STATS_NAMES_MAX + 1);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_fallback_is_the_default_or_the_only_matrix),
        TEST(a_replaced_matrix_lives_until_its_last_user_lets_go),
        TEST(a_reader_never_sees_a_released_or_older_matrix),
        TEST(totals_and_buckets_add_up),
        TEST(names_past_the_limit_share_the_empty_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Which version a ring's entry gets. */
#include "daemon/front/shm/ring_decode.h"
#include "tests/unit/core_support.h"

static void an_entry_gets_the_version_published_since_the_turn_began(void **state) {
    (void)state;
    static const char owner;
    static struct region_table regions;
    struct region region = {.owner = &owner, .size = 4096}, *used[2];
    region_table_add(&regions, &region);
    struct ring_entry entry = {.dtype = DTYPE_F16, .rows = 1, .columns = 1, .out_size = 2};
    entry.in_region = entry.out_region = region.id;
    entry.out_offset = REGION_ALIGNMENT;

    struct matrix old = test_matrix("w", 1, 1, DTYPE_F16), new = test_matrix("w", 1, 1, DTYPE_F16);
    struct registry_view view = {.registry = registry_create()};
    struct ring_scope scope = {.view = &view, .regions = &regions, .tensor_bytes = region.size};
    struct error error;
    assert_true(registry_publish(view.registry, (struct matrix *[]){&old}, 1, NULL, &error));
    assert_ptr_equal(registry_view_catalog(&view)->fallback, &old);
    assert_true(registry_publish(view.registry, (struct matrix *[]){&new}, 1, NULL, &error));

    struct request request = {0};
    assert_true(ring_decode(&entry, &(struct ring_target){0}, (char[RING_TEXT_BYTES]){0}, &scope, &owner,
                            &request, used, &error));
    assert_ptr_equal(request.matrix, &new);
    matrix_release(request.matrix);
    registry_view_close(&view);
    registry_destroy(view.registry);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_entry_gets_the_version_published_since_the_turn_began)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* A put that is published while a KServe request is being prepared. */
#include "daemon/front/kserve/body.h"
#include "daemon/front/kserve/models.h"
#include "tests/unit/core_support.h"

static void the_class_count_is_cut_and_checked_on_the_catalog_that_the_exchange_read(void **state) {
    (void)state;
    struct options options = {.limits.tensor_bytes = 4096};
    struct service service = {.options = &options, .view.registry = registry_create()};
    struct matrix old = test_matrix("w", 8, 1, DTYPE_F16), new = test_matrix("w", 3, 1, DTYPE_F16);
    struct error error;
    assert_true(registry_publish(service.view.registry, (struct matrix *[]){&old}, 1, NULL, &error));
    assert_ptr_equal(service_catalog(&service)->fallback, &old);
    assert_true(registry_publish(service.view.registry, (struct matrix *[]){&new}, 1, NULL, &error));

    struct inference inference = {.class_count = 100};
    struct session session = {.service = &service};
    struct exchange exchange = {.session = &session,
                                .task = &inference,
                                .frame = {.matrix = "w", .shape = {1, 1}, .dtype = DTYPE_F16}};
    assert_true(kserve_infer.prepare(&exchange, &error));
    assert_ptr_equal(inference.gemm.request.matrix, &old);
    assert_int_equal(inference.gemm.request.options.top_k, 8);
    registry_view_close(&service.view);
    registry_destroy(service.view.registry);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_class_count_is_cut_and_checked_on_the_catalog_that_the_exchange_read)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The validator, and the messages for requests that the engine ends. */
#include "tests/unit/core_support.h"

enum { TENSOR_BYTES = 1 << 20 };

static struct matrix wide, tiny;
static struct registry_view view;
static struct request request;
static struct error error;

static int set_up(void **state) {
    (void)state;
    wide = test_matrix("wide", 5000, 16, DTYPE_F16);
    tiny = test_matrix("tiny", 3, 2, DTYPE_BF16);
    wide.version = 0xabc;
    strcpy(wide.label, "monday");
    view = (struct registry_view){.registry = registry_create()};
    return !registry_publish(view.registry, (struct matrix *[]){&wide, &tiny}, 2, NULL, &error);
}

static int tear_down(void **state) {
    (void)state;
    registry_view_close(&view);
    registry_destroy(view.registry);
    return wide.references != 0 || tiny.references != 0;
}

static bool validate(struct gemm_call call) {
    return request_validate(&call, registry_view_catalog(&view), TENSOR_BYTES, &request, &error);
}

#define WIDE .matrix = "wide", .columns = 16, .dtype = DTYPE_F16
#define TINY .matrix = "tiny", .columns = 2, .dtype = DTYPE_F32

static void valid_calls_get_their_row_sizes(void **state) {
    (void)state;
    static const struct {
        struct gemm_call call;
        enum dtype out_dtype;
        size_t a_bytes, c_bytes, indices_bytes;
    } cases[] = {
        {{WIDE, .rows = 104, .timeout_us = 7}, DTYPE_F16, 32, 10000, 0},
        {{WIDE, .label = "monday", .has_version = true, .version = 0xabc}, DTYPE_F16, 32, 10000, 0},
        {{WIDE, .rows = 1, .out_dtype = DTYPE_F32}, DTYPE_F32, 32, 20000, 0},
        {{WIDE, .rows = 128, .top_k = 1024}, DTYPE_F32, 32, 4096, 4096},
        {{WIDE, .rows = 32768, .reduce = REDUCE_MAX}, DTYPE_F32, 32, 4, 0},
        {{TINY, .rows = 1}, DTYPE_F32, 8, 12, 0},
        {{TINY, .rows = 1, .out_dtype = DTYPE_BF16}, DTYPE_BF16, 8, 6, 0},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_true(validate(cases[i].call));
        assert_string_equal(request.matrix->name, cases[i].call.matrix);
        assert_int_equal(request.matrix->references, 2);
        assert_int_equal(request.rows, cases[i].call.rows);
        assert_int_equal(request.timeout_us, cases[i].call.timeout_us);
        assert_int_equal(request.options.out_dtype, cases[i].out_dtype);
        assert_int_equal(request.a_row_bytes, cases[i].a_bytes);
        assert_int_equal(request.c_row_bytes, cases[i].c_bytes);
        assert_int_equal(request.indices_row_bytes, cases[i].indices_bytes);
        matrix_release(request.matrix);
    }
}

static void bad_calls_say_what_was_wanted_and_what_came(void **state) {
    (void)state;
    static const struct {
        struct gemm_call call;
        enum status status;
        const char *message;
    } cases[] = {
        {{.matrix = "wid"}, STATUS_UNKNOWN_MATRIX, "\"wid\"; the daemon serves tiny, wide"},
        {{0}, STATUS_UNKNOWN_MATRIX, "no default_matrix"},
        {{WIDE, .has_version = true}, STATUS_VERSION_MISMATCH, "0000000000000abc, not 0000000000000000"},
        {{WIDE, .label = "friday"}, STATUS_VERSION_MISMATCH, "\"monday\", not \"friday\""},
        {{TINY, .label = "friday"}, STATUS_VERSION_MISMATCH, "has no label"},
        {{.matrix = "wide", .columns = (1ULL << 32) + 16},
         STATUS_SHAPE_MISMATCH,
         "K=16 columns, got 4294967312"},
        {{.matrix = "wide", .columns = 16, .dtype = DTYPE_BF16}, STATUS_DTYPE_MISMATCH, "f16 or f32"},
        {{.matrix = "wide", .columns = 16, .dtype = 99}, STATUS_DTYPE_MISMATCH, "got unknown"},
        {{TINY, .out_dtype = DTYPE_F16}, STATUS_DTYPE_MISMATCH, "out_dtype must be bf16 or f32"},
        {{WIDE, .top_k = 1, .out_dtype = DTYPE_F16}, STATUS_DTYPE_MISMATCH, "top_k returns f32"},
        {{WIDE, .top_k = 5001}, STATUS_BAD_REQUEST, "from 1 to 5000"},
        {{TINY, .top_k = 4}, STATUS_BAD_REQUEST, "from 1 to 3"},
        {{TINY, .top_k = 1, .reduce = REDUCE_SUM}, STATUS_BAD_REQUEST, "exclude each other"},
        {{TINY, .reduce = REDUCE_COUNT}, STATUS_BAD_REQUEST, "logsumexp"},
        {{WIDE, .rows = 105}, STATUS_TOO_LARGE, "(limits.tensor_bytes); send at most 104 rows"},
        {{WIDE, .rows = 129, .top_k = 1024}, STATUS_TOO_LARGE, "the result has 129 rows"},
        {{WIDE, .rows = 32769, .reduce = REDUCE_SUM}, STATUS_TOO_LARGE, "A has 32769 rows"},
        {{WIDE, .rows = 1ULL << 63}, STATUS_TOO_LARGE, "limits.tensor_bytes"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(validate(cases[i].call));
        assert_error(&error, cases[i].status, cases[i].message);
        assert_int_equal(wide.references + tiny.references, 2);
    }
}

static void refusals_count_under_the_matrix_asked_for(void **state) {
    (void)state;
    const struct catalog *catalog = registry_view_catalog(&view);
    request_count_refusal(&(struct gemm_call){WIDE}, catalog, STATUS_OVERLOADED);
    request_count_refusal(&(struct gemm_call){.matrix = "other"}, catalog, STATUS_UNKNOWN_MATRIX);
    request_count_refusal(NULL, catalog, STATUS_BAD_FRAME);
    struct stats_report report;
    stats_read_entry(wide.model->stats, &report);
    assert_int_equal(report.errors, 1);
    assert_int_equal(report.errors_by_code[STATUS_OVERLOADED], 1);
    stats_read(catalog->stats, 0, &report);
    assert_int_equal(report.errors, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(valid_calls_get_their_row_sizes),
        cmocka_unit_test(bad_calls_say_what_was_wanted_and_what_came),
        cmocka_unit_test(refusals_count_under_the_matrix_asked_for),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}

/* Each instruction set, with one thread and with several, against the CPU backend's order written out. */
#include "daemon/backend/cpu/cpu.h"
#include "daemon/core/engine.h"
#include "kernels/cpu/fold.h"
#include "kernels/cpu/select.h"
#include "tests/unit/core_support.h"

static struct error error;

/* Values that `dtype` holds exactly, over enough exponents to reach f16's subnormals and f32's. */
static float *random_values(uint64_t *seed, enum dtype dtype, size_t count) {
    float *values = malloc(count * sizeof *values);
    bool tiny = dtype != DTYPE_F16 && count % 2 == 1;
    for (size_t i = 0; i < count; i++) {
        float value = (float)random_below(seed, 4096) - 2048;
        value = ldexpf(value, -(int)random_below(seed, 26) - (tiny ? 60 : 0));
        value /= dtype == DTYPE_F32 ? 3 : 1;
        float rounded;
        dtype_narrow(dtype, &value, &rounded, 1);
        dtype_widen(dtype, &rounded, &values[i], 1);
    }
    return values;
}

static void upload(struct backend *backend, struct matrix *matrix, const float *b) {
    struct backend_matrix_spec spec = {.n = matrix->n, .k = matrix->k, .dtype = matrix->dtype};
    assert_true(backend->ops->matrix_create(backend, &spec, &matrix->storage, &error));
    enum { STEP_ROWS = 50 };
    float *weights = malloc(sizeof *weights * STEP_ROWS * spec.k);
    for (uint32_t row = 0; row < spec.n; row += STEP_ROWS) {
        uint32_t rows = spec.n - row < STEP_ROWS ? spec.n - row : STEP_ROWS;
        dtype_narrow(spec.dtype, b + (size_t)row * spec.k, weights, (size_t)rows * spec.k);
        assert_true(backend->ops->matrix_upload(backend, matrix->storage, row, rows, weights, &error));
    }
    free(weights);
    assert_true(backend->ops->matrix_plan(backend, matrix->storage, &error));
}

static void check_shape(struct backend *backend, struct engine *engine, enum dtype dtype, size_t m, size_t n,
                        size_t k) {
    uint64_t seed = m * n * k;
    struct matrix matrix = test_matrix("w", n, k, dtype);
    float *a = random_values(&seed, dtype, m * k);
    float *b = random_values(&seed, dtype, n * k);
    float *c = malloc(m * n * sizeof *c);
    upload(backend, &matrix, b);
    assert_true(engine_try_matrix(engine, &matrix, a, m, c, &error));
    for (size_t i = 0; i < m * n; i++) {
        float sum = 0;
        size_t chain_k = dtype == DTYPE_F32 ? 128 : k;
        for (size_t first = 0; first < k; first += chain_k) {
            float chain = 0;
            for (size_t j = first; j < k && j < first + chain_k; j++)
                chain = fmaf(a[i / n * k + j], b[i % n * k + j], chain);
            sum = dtype == DTYPE_F32 ? sum + chain : chain;
        }
        assert_memory_equal(&c[i], &sum, sizeof sum);
    }
    backend->ops->matrix_destroy(backend, matrix.storage);
    free(a), free(b), free(c);
}

static void gives_the_reference_bits(void **state) {
    static const uint32_t shapes[][3] = {{1, 1, 1},      {2, 33, 17}, {3, 64, 513},
                                         {4, 65, 16},    {5, 129, 3}, {6, 200, 31},
                                         {13, 70, 1100}, {300, 9, 5}, {31, 700, 65}};
    for (int threads = 1; threads <= 3; threads += 2) {
        struct backend_config config = {.cpu_threads = threads, .cpu_isa = *state};
        struct engine_config engine_config = {.cpu = -1};
        if (!cpu_backend_open(&config, &engine_config.backend, &error)) {
            assert_error(&error, STATUS_BAD_REQUEST, "which this processor cannot run");
            skip();
        }
        struct backend *backend = engine_config.backend;
        assert_non_null(strstr(backend->info.device, config.cpu_isa));
        struct engine *engine;
        assert_true(engine_start(&engine_config, &engine, &error));
        for (size_t i = 0; i < COUNT_OF(shapes); i++) {
            for (enum dtype dtype = DTYPE_F16; dtype <= DTYPE_F32; dtype++)
                check_shape(backend, engine, dtype, shapes[i][0], shapes[i][1], shapes[i][2]);
        }
        engine_stop(engine);
        backend->ops->close(backend);
    }
}

/* Only the first and the last strip are touched, so the 8 GiB between them cost nothing. */
static void weights_past_2_to_the_32_are_reached(void **state) {
    (void)state;
    enum { K = 1 << 16, N = (1 << 16) + 64 };
    static uint16_t a[K];
    static float c[N];
    a[K - 1] = 0x4000; /* 2 */
    struct backend *backend;
    struct backend_matrix *matrix;
    assert_true(cpu_backend_open(&(struct backend_config){.cpu_threads = 1}, &backend, &error));
    const struct backend_ops *ops = backend->ops;
    struct backend_matrix_spec spec = {.n = N, .k = K, .dtype = DTYPE_F16};
    if (!ops->matrix_create(backend, &spec, &matrix, &error)) {
        ops->close(backend);
        print_message("%s\n", error.message);
        skip();
    }
    assert_true(ops->matrix_upload(backend, matrix, N - 1, 1, a, &error));
    struct segment segment = {.a = {&(struct backend_buffer){.host = a}, 0},
                              .c = {&(struct backend_buffer){.host = c}, 0},
                              .rows = 1,
                              .options = {.a_dtype = DTYPE_F16, .out_dtype = DTYPE_F32}};
    for (uint32_t column = 0; column < N; column += N - 64) {
        ops->submit(backend, &(struct slice){matrix, &segment, .segment_count = 1, .rows = 1, .dense_rows = 1,
                                             .first_column = column, .columns = 64});
        while (ops->poll(backend, 0, &error) == 0)
            continue;
    }
    assert_true(c[63] == 0 && c[N - 1] == 4);
    ops->matrix_destroy(backend, matrix);
    ops->close(backend);
}

static void selection_ranks_ties_zeros_and_nan_as_the_protocol_says(void **state) {
    (void)state;
    const float values[] = {NAN, -0.0F, 1, -INFINITY, 0, INFINITY, 1, -NAN, -0.0F, -1e-45F};
    const int32_t order[] = {5, 2, 6, 1, 4, 8, 9, 3, 0, 7};
    for (uint32_t k = 1; k <= COUNT_OF(values); k++) {
        uint64_t heap[COUNT_OF(values)];
        float best[COUNT_OF(values)];
        int32_t indices[COUNT_OF(values)];
        select_add(heap, k, values, 0, 3);
        select_add(heap, k, values + 3, 3, COUNT_OF(values) - 3);
        select_finish(heap, k, best, indices);
        assert_memory_equal(indices, order, k * sizeof *order);
        for (uint32_t i = 0; i < k; i++) {
            uint32_t canonical;
            dtype_narrow(DTYPE_F32, &values[order[i]], &canonical, 1);
            assert_memory_equal(&best[i], &canonical, sizeof canonical);
        }
    }
}

static void reductions_do_not_depend_on_where_slices_end(void **state) {
    (void)state;
    enum { COUNT = 1000 };
    uint64_t seed = 1;
    float values[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        values[i] =
            ldexpf((float)random_below(&seed, 1 << 20) - (1 << 19), -16 - (int)random_below(&seed, 60));
    void (*const folds[])(struct fold *, const float *, uint32_t) = {fold_sum, fold_exponentials};
    for (size_t i = 0; i < COUNT_OF(folds); i++) {
        struct fold whole = fold_start();
        folds[i](&whole, values, COUNT);
        for (uint32_t end = FOLD_COLUMNS; end < COUNT; end += FOLD_COLUMNS) {
            struct fold parts = fold_start();
            folds[i](&parts, values, end);
            folds[i](&parts, values + end, COUNT - end);
            assert_true(parts.sum == whole.sum);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        {"avx512_gives_the_reference_bits", gives_the_reference_bits, NULL, NULL, "avx512"},
        {"avx2_gives_the_reference_bits", gives_the_reference_bits, NULL, NULL, "avx2"},
        {"portable_gives_the_reference_bits", gives_the_reference_bits, NULL, NULL, "portable"},
        cmocka_unit_test(weights_past_2_to_the_32_are_reached),
        cmocka_unit_test(selection_ranks_ties_zeros_and_nan_as_the_protocol_says),
        cmocka_unit_test(reductions_do_not_depend_on_where_slices_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

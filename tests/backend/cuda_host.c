/* The CUDA backend's decisions, with no GPU: the size of passes and slices, the resident kernel's layout, and
 * which way the pipeline runs a slice. The linker puts the functions below in place of those that reach a
 * device. */
#include <stdlib.h>

#include "daemon/backend/cuda/pipeline.h"
#include "tests/unit/core_support.h"

enum { H100_SHARED_BYTES = 230656, A100_SHARED_BYTES = 165120, L4_SHARED_BYTES = 99584, MS = 1000000 };

static struct {
    struct gpu gpu;
    struct pipeline pipeline;
    uint32_t flags[BACKEND_IN_FLIGHT];
    struct resident_mailbox mailbox;
    struct backend_matrix plain, other, layer;
    struct segment segment;
    bool probe;
    unsigned starts, launches, clears, attributes;
    cudaStream_t captured;
    cudaError_t start_result, query_result;
} f;
static struct error error;
static char kernels[2];
static const struct backend_buffer on_host = {.host = kernels, .address = 4096},
                                   on_device = {.address = 4096};

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-unused-parameters)
#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC diagnostic ignored "-Wunused-parameter"
cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **params) {
    f.starts++;
    f.attributes = config->numAttrs;
    return f.start_result;
}

cudaError_t __wrap_cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    f.captured = stream;
    return cudaErrorNotSupported;
}

cudaError_t __wrap_launcher_run(struct launcher *launcher, struct device_pass *pass,
                                const struct slice *slice, bool alone) {
    f.launches++;
    launcher->launched++;
    return cudaSuccess;
}

cudaError_t __wrap_cudaStreamQuery(cudaStream_t stream) {
    return f.query_result;
}

cudaError_t __wrap_cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    f.clears++;
    return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-unused-parameters)

static struct backend_matrix matrix_of(uint32_t n, uint32_t k, enum dtype dtype, void *kernel) {
    static uint64_t address;
    return (struct backend_matrix){.n = n,
                                   .k = k,
                                   .b = address += 4096,
                                   .shape = plan_shape(&f.gpu, n, k, dtype),
                                   .kernels.table[KERNEL_RESIDENT].handle = kernel};
}

static int start(void **state) {
    (void)state;
    memset(&f, 0, sizeof f);
    f.gpu.properties.multiProcessorCount = 132;
    f.query_result = cudaErrorNotReady;
    f.pipeline.gpu = &f.gpu;
    f.pipeline.resident = (struct resident){.gpu = &f.gpu,
                                            .grid = resident_grid_for(132, H100_SHARED_BYTES),
                                            .mailbox = &f.mailbox,
                                            .streak_needed = 1,
                                            .last_matrix_lock = PTHREAD_MUTEX_INITIALIZER};
    for (size_t i = 0; i < BACKEND_IN_FLIGHT; i++)
        f.pipeline.submitted[i].launcher.flag = &f.flags[i];
    f.plain = matrix_of(2048, 4096, DTYPE_F16, &kernels[0]);
    f.other = matrix_of(50257, 768, DTYPE_F32, &kernels[0]);
    f.layer = matrix_of(2048, 4096, DTYPE_F16, &kernels[1]);
    return 0;
}

static struct resident_request posted(void) {
    uint32_t words[POST_WORDS];
    for (size_t i = 0; i < POST_WORDS; i++) {
        assert_int_equal(f.mailbox.post[i] >> 32, f.mailbox.post[0] >> 32);
        words[i] = (uint32_t)f.mailbox.post[i];
    }
    struct resident_request request;
    memcpy(&request, words, sizeof request);
    return request;
}

static void submit(struct backend_matrix *matrix, uint32_t rows, enum reduce reduce,
                   const struct backend_buffer *buffer) {
    enum dtype dtype = matrix->shape.dtype;
    f.segment = (struct segment){.a = {buffer, 0},
                                 .c = {buffer, 0},
                                 .rows = rows,
                                 .options = {.a_dtype = dtype, .out_dtype = dtype, .reduce = reduce}};
    assert_int_not_equal(pipeline_pass_rows(&f.pipeline, matrix, rows), 0);
    pipeline_submit(&f.pipeline, &(struct slice){.matrix = matrix,
                                                 .segments = &f.segment,
                                                 .segment_count = 1,
                                                 .rows = rows,
                                                 .columns = matrix->n,
                                                 .probe = f.probe});
}

static int poll_at(uint64_t now_ms) {
    return pipeline_poll(&f.pipeline, now_ms * MS, &error);
}

static void answer(uint32_t pairs) {
    for (uint32_t i = 0; i < pairs; i++)
        f.mailbox.done[i] = (uint32_t)(f.mailbox.post[0] >> 32);
}

static void complete(void) {
    answer(LINK_PAIRS_MAX);
    f.flags[0] = f.pipeline.submitted[0].launcher.launched;
    assert_int_equal(poll_at(1), 1);
}

static void run(struct backend_matrix *matrix, enum reduce reduce) {
    submit(matrix, 1, reduce, &on_host);
    complete();
}

static void every_pass_and_slice_fits_its_memory(void **state) {
    (void)state;
    const uint32_t sizes[] = {1, 63, 384, 4096, 50257, MATRIX_K_MAX};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes) * COUNT_OF(sizes); i++) {
        struct backend_matrix matrix =
            matrix_of(sizes[i / 2 % COUNT_OF(sizes)], sizes[i / 2 / COUNT_OF(sizes)],
                      i % 2 ? DTYPE_F32 : DTYPE_F16, NULL);
        for (uint64_t waiting = 1; waiting < 1000000; waiting = 3 * waiting + 1) {
            uint32_t rows = sizing_rows(&matrix, waiting, (enum traffic)(waiting / 3 % 3));
            assert_in_range(rows, 1, least(waiting, BACKEND_PASS_ROWS));
            assert_in_range((uint64_t)rows * matrix.shape.row_bytes, 1, SIZING_A_BYTES);
            struct slice slice = {.matrix = &matrix, .rows = rows, .dense_rows = waiting % 2 ? rows : 0};
            for (; slice.first_column < matrix.n; slice.first_column += slice.columns) {
                slice.columns = sizing_columns(&f.gpu, &slice);
                assert_int_equal(slice.first_column % COLUMN_ALIGNMENT, 0);
                assert_in_range(slice.columns, 1, least(matrix.n - slice.first_column, SELECT_COLUMNS_MAX));
                assert_in_range(rows * round_up(slice.columns, COLUMN_ALIGNMENT), 1, SIZING_VALUES);
                assert_true(rows <= SIZING_SLICED_ROWS || slice.columns == matrix.n);
            }
        }
    }
}

static void every_card_gets_a_layout_that_the_kernel_takes(void **state) {
    (void)state;
    const uint32_t shared[] = {H100_SHARED_BYTES, A100_SHARED_BYTES, L4_SHARED_BYTES};
    assert_int_equal(resident_grid_for(132, 48 << 10).blocks, 0);
    for (uint32_t i = 0; i < 3000; i++) {
        struct resident_grid grid = resident_grid_for(2 + i % 140, shared[i % 3]);
        assert_in_range(resident_shared_bytes(grid), 96 << 10, shared[i % 3]);
        assert_int_equal(grid.a_slots % A_FEED_WARPS + grid.b_slots % B_FEED_WARPS, 0);
        struct resident_request request = {.n = 1 + i * i % 70000,
                                           .k = 1 + i * 37 % 15000,
                                           .rows = i % 2 ? 1 : 1 + i % 300,
                                           .type = i / 3 % 3};
        if (!resident_arrange(grid, &request)) {
            assert_int_not_equal(request.rows, 1);
            continue;
        }
        assert_int_equal(MULTIPLY_WARPS % (request.column_warps * request.row_warps), 0);
        assert_in_range(request.rows * result_row_bytes(request.n), 1, RESIDENT_RESULTS_BYTES);
        assert_in_range(request.rows * stages_of(request.k, request.type), 1,
                        RELAYED_ROWS_BYTES / STAGE_ROW_BYTES);
    }
}

static void one_kernel_serves_matrices_in_turn_and_an_epilogue_has_its_own(void **state) {
    (void)state;
    for (int i = 0; i < 6; i++) {
        run(i % 2 ? &f.other : &f.plain, REDUCE_NONE);
        assert_int_equal(posted().b, i % 2 ? f.other.b : f.plain.b);
    }
    uint32_t generation = posted().generation;
    assert_int_equal(f.starts, 1);
    run(&f.layer, REDUCE_NONE);
    assert_int_not_equal(posted().generation, generation);
    assert_int_equal(f.starts, 2);
    assert_int_equal(f.launches, 0);
}

static void a_slice_is_complete_when_every_pair_has_answered(void **state) {
    (void)state;
    f.pipeline.resident.sequence = UINT32_MAX;
    f.mailbox.done[49] = 1;
    submit(&f.other, 2, REDUCE_NONE, &on_host);
    answer(49); /* each row's 50,257 columns are 25 parts */
    assert_int_equal(poll_at(1), 0);
    assert_int_equal(pipeline_pass_rows(&f.pipeline, &f.other, 1000), 0);
    answer(50);
    assert_int_equal(poll_at(1), 1);
}

static void a_request_clears_the_rows_of_the_one_before(void **state) {
    (void)state;
    submit(&f.plain, 5, REDUCE_NONE, &on_host);
    struct resident_request first = posted();
    complete();
    assert_int_equal(poll_at(2) + poll_at(100), 0);
    assert_int_equal(posted().rows, 0); /* which only keeps the kernel waiting */
    run(&f.other, REDUCE_NONE);
    assert_int_not_equal(posted().half, first.half);
    assert_int_equal(posted().stale_stages, 5 * stages_of(first.k, first.type));
    assert_int_equal(f.clears, 0);
    resident_rest(&f.pipeline.resident);
    assert_int_equal(f.clears, 1);
}

static void traffic_that_alternates_stops_starting_the_kernel(void **state) {
    (void)state;
    for (int i = 0; i < 100; i++)
        run(&f.plain, i % 2 ? REDUCE_MAX : REDUCE_NONE);
    assert_int_equal(f.starts, 1);
    assert_int_equal(f.launches, 99);
}

static void searches_between_products_stop_starting_the_kernel(void **state) {
    (void)state;
    for (int i = 0; i < 50; i++) {
        run(&f.plain, REDUCE_NONE);
        resident_make_way(&f.pipeline.resident);
    }
    assert_int_equal(f.starts, 1);
    assert_int_equal(f.launches, 49);
}

static void a_caller_that_only_searches_is_warmed_up_for_once(void **state) {
    (void)state;
    struct resident *resident = &f.pipeline.resident;
    run(&f.plain, REDUCE_NONE);
    for (int i = 0; i < 10; i++) {
        resident_make_way(resident);
        resident_rest(resident);
        resident_warm_up(resident);
    }
    assert_int_equal(f.starts, 2);
}

static void a_brief_stay_ends_whether_the_kernel_is_idle_or_busy(void **state) {
    (void)state;
    run(&f.plain, REDUCE_NONE);
    assert_int_equal(poll_at(1000), 0);
    assert_int_equal(f.starts, 1);
    f.pipeline.resident.stays_briefly = true;
    assert_int_equal(poll_at(1001) + poll_at(1002) + poll_at(1200), 0);
    assert_int_equal(f.starts, 2);

    submit(&f.plain, 1, REDUCE_NONE, &on_host);
    assert_int_equal(poll_at(1300), 0);
    assert_int_equal(posted().rows, 1);
    answer(LINK_PAIRS_MAX);
    assert_int_equal(poll_at(1301), 1);
    submit(&f.plain, 1, REDUCE_NONE, &on_host);
    assert_int_equal(f.starts, 3);
    assert_int_equal(f.launches, 0);
}

static void the_kernel_answers_and_then_makes_way_for_a_load(void **state) {
    (void)state;
    submit(&f.plain, 1, REDUCE_NONE, &on_host);
    uint32_t generation = posted().generation;
    f.gpu.loader_busy = 1;
    assert_int_equal(poll_at(1), 0);
    assert_int_equal(posted().generation, generation);
    complete();
    assert_int_not_equal(posted().generation, generation);
    run(&f.plain, REDUCE_NONE);
    assert_int_equal(f.launches, 1);
}

static void rows_on_the_device_are_launched_unless_mps_shares_it(void **state) {
    (void)state;
    for (int mps = 0; mps < 2; mps++) {
        f.gpu.properties.mpsEnabled = mps;
        submit(&f.plain, 1, REDUCE_NONE, &on_device);
        complete();
        assert_int_equal(f.starts, mps);
    }
}

static void a_slice_is_launched_if_the_kernel_gives_up_or_cannot_start(void **state) {
    (void)state;
    submit(&f.plain, 1, REDUCE_NONE, &on_host);
    assert_int_equal(poll_at(1) + poll_at(10) + f.launches, 0);
    f.query_result = cudaSuccess;
    assert_int_equal(poll_at(20), 0);
    assert_int_equal(f.launches, 1);
    complete();
    f.start_result = cudaErrorCooperativeLaunchTooLarge;
    run(&f.plain, REDUCE_NONE);
    run(&f.plain, REDUCE_NONE);
    assert_int_equal(f.starts, 2);
    assert_int_equal(f.launches, 3);
}

static void a_failed_kernel_fails_the_device(void **state) {
    (void)state;
    submit(&f.plain, 1, REDUCE_NONE, &on_host);
    f.query_result = cudaErrorIllegalAddress;
    assert_int_equal(poll_at(1), 0);
    assert_int_equal(poll_at(10), -1);
    assert_error(&error, STATUS_DEVICE_FAILED, "running a batch");
}

static void the_probe_checks_a_running_kernel_and_starts_none(void **state) {
    (void)state;
    f.probe = true;
    run(&f.plain, REDUCE_NONE);
    assert_int_equal(f.starts, 0);
    f.probe = false;
    run(&f.other, REDUCE_NONE);
    f.probe = true;
    run(&f.plain, REDUCE_NONE);
    assert_true(posted().b == f.plain.b && f.launches == 1);
    resident_rest(&f.pipeline.resident);
    resident_warm_up(&f.pipeline.resident);
    assert_int_equal(posted().b, f.other.b);
}

static void a_warm_up_loads_the_last_matrix_while_it_exists(void **state) {
    (void)state;
    struct resident *resident = &f.pipeline.resident;
    run(&f.other, REDUCE_NONE);
    resident_rest(resident);
    resident_warm_up(resident);
    resident_warm_up(resident);
    assert_int_equal(f.starts, 2);
    assert_true(posted().b == f.other.b && posted().rows == 0);
    resident_rest(resident);
    resident_forget(resident, &f.other);
    resident_warm_up(resident);
    assert_int_equal(f.starts, 2);
}

static void only_code_that_can_wait_is_launched_early(void **state) {
    (void)state;
    for (unsigned can_wait = 0; can_wait < 2; can_wait++) {
        struct kernel kernel = {.can_wait = can_wait};
        assert_int_equal(kernel_launch(&kernel, (struct launch){.early = true}, NULL, NULL), cudaSuccess);
        assert_int_equal(f.attributes, can_wait);
    }
}

static void timing_never_captures_the_stream_that_tables_allocate_on(void **state) {
    (void)state;
    f.gpu.loader_stream = (cudaStream_t)&f.gpu;
    struct tuner tuner = {.gpu = &f.gpu, .capture_stream = (cudaStream_t)&f.pipeline};
    float time_us;
    assert_false(tuner_time(&tuner, NULL, NULL, 1, 1, &time_us, &error));
    assert_ptr_equal(f.captured, tuner.capture_stream);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(every_pass_and_slice_fits_its_memory, start),
        cmocka_unit_test_setup(every_card_gets_a_layout_that_the_kernel_takes, start),
        cmocka_unit_test_setup(one_kernel_serves_matrices_in_turn_and_an_epilogue_has_its_own, start),
        cmocka_unit_test_setup(a_slice_is_complete_when_every_pair_has_answered, start),
        cmocka_unit_test_setup(a_request_clears_the_rows_of_the_one_before, start),
        cmocka_unit_test_setup(traffic_that_alternates_stops_starting_the_kernel, start),
        cmocka_unit_test_setup(searches_between_products_stop_starting_the_kernel, start),
        cmocka_unit_test_setup(a_caller_that_only_searches_is_warmed_up_for_once, start),
        cmocka_unit_test_setup(a_brief_stay_ends_whether_the_kernel_is_idle_or_busy, start),
        cmocka_unit_test_setup(the_kernel_answers_and_then_makes_way_for_a_load, start),
        cmocka_unit_test_setup(rows_on_the_device_are_launched_unless_mps_shares_it, start),
        cmocka_unit_test_setup(a_slice_is_launched_if_the_kernel_gives_up_or_cannot_start, start),
        cmocka_unit_test_setup(a_failed_kernel_fails_the_device, start),
        cmocka_unit_test_setup(the_probe_checks_a_running_kernel_and_starts_none, start),
        cmocka_unit_test_setup(a_warm_up_loads_the_last_matrix_while_it_exists, start),
        cmocka_unit_test_setup(only_code_that_can_wait_is_launched_early, start),
        cmocka_unit_test_setup(timing_never_captures_the_stream_that_tables_allocate_on, start),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "daemon/backend/cuda/launcher.h"

#include "daemon/backend/cuda/buffers.h"

enum {
    SCORES_BYTES = SIZING_VALUES * sizeof(float),
    SUMMARIES_BYTES = SIZING_VALUES / GROUP_COLUMNS * sizeof(struct group_summary),
    MEMORY_BYTES = SCORES_BYTES + SUMMARIES_BYTES + LT_WORKSPACE_BYTES,
    RAGGED_ROW_BYTES = 8 << 10,
};

bool launcher_open(struct launcher *launcher, struct gpu *gpu, struct error *error) {
    launcher->gpu = gpu;
    return gpu_check(
               cudaStreamCreateWithPriority(&launcher->stream, cudaStreamNonBlocking, gpu->top_priority + 1),
               "creating a stream", error) &&
           gpu_allocate_host(sizeof *launcher->flag, (void **)&launcher->flag, error) &&
           gpu_allocate(gpu, MEMORY_BYTES, 0, &launcher->memory, error);
}

void launcher_close(struct launcher *launcher) {
    if (launcher->stream != NULL)
        (void)cudaStreamDestroy(launcher->stream);
    if (launcher->flag != NULL)
        (void)cudaFreeHost(launcher->flag);
    gpu_free(launcher->gpu, launcher->memory, MEMORY_BYTES);
}

/* A kernel that writes across the link holds its SMs meanwhile, which is worth it for little output or for
 * many destinations. Long rows that start at odd addresses would cross it a value at a time, so they are
 * staged. */
static bool is_staged(const struct device_pass *pass, const struct slice *slice) {
    if (pass->common_output == OUTPUT_NONE || slice->matrix->n > INT32_MAX / sizeof(float))
        return false; /* a copy's pitch has 31 bits */
    uint64_t row_bytes = dtype_bytes(slice->segments->options.out_dtype) * slice->columns;
    if (slice->matrix->n % 4 != 0 && row_bytes >= RAGGED_ROW_BYTES)
        return true;
    return slice->segment_count <= PASS_COPIES_MAX && !sizing_is_direct(slice->rows, row_bytes);
}

static cudaError_t copy_out(const struct launcher *launcher, const struct slice *slice,
                            const struct row_map *staged) {
    size_t value_bytes = dtype_bytes(slice->segments->options.out_dtype);
    size_t row_bytes = value_bytes * slice->matrix->n;
    size_t width_bytes = value_bytes * slice->columns;
    uint64_t from = launcher->memory;
    cudaError_t result = cudaSuccess;
    for (uint32_t i = 0; i < slice->segment_count && result == cudaSuccess; i++) {
        const struct segment *segment = &slice->segments[i];
        void *to = gpu_pointer(buffer_address(segment->c) + value_bytes * slice->first_column);
        if (segment->rows == 1 || (width_bytes == row_bytes && staged->c_step_bytes == row_bytes))
            result = cudaMemcpyAsync(to, gpu_pointer(from), segment->rows * width_bytes, cudaMemcpyDefault,
                                     launcher->stream);
        else
            result = cudaMemcpy2DAsync(to, row_bytes, gpu_pointer(from), staged->c_step_bytes, width_bytes,
                                       segment->rows, cudaMemcpyDefault, launcher->stream);
        from += segment->rows * staged->c_step_bytes;
    }
    return result;
}

/* cuBLASLt may read and write more rows than the slice has, and was admitted for exactly one alignment. */
static const struct method *choose_staged(const struct device_pass *pass, const struct slice *slice,
                                          uint32_t pitch) {
    const struct backend_matrix *matrix = slice->matrix;
    const struct method *fastest = plan_fastest(matrix->plan, slice->rows);
    const struct cublas_shape *shape = fastest->cublas != NULL ? &fastest->cublas->shape : NULL;
    bool only_rounds =
        matrix->cubin == NULL && !matrix->normalize && !pass->converts && pass->common_output != OUTPUT_F32;
    if (shape != NULL && only_rounds && shape->columns == pitch &&
        2ULL * shape->rows * shape->pitch <= SIZING_A_BYTES && 2ULL * shape->rows * pitch <= SCORES_BYTES)
        return fastest;
    return plan_own(matrix->plan, slice->rows);
}

/* A pass's slices multiply side by side on their launchers, but select one after another. */
static cudaError_t select_rows(const struct launcher *launcher, struct device_pass *pass,
                               const struct slice *slice, struct selection selection) {
    struct select_params params = {.rows = pass->rows,
                                   .selection = selection,
                                   .state = pass->state,
                                   .first_column = slice->first_column,
                                   .columns = slice->columns,
                                   .is_last = slice_is_last(slice)};
    struct launch launch = {
        .blocks_x = slice->rows, .threads = SELECT_THREADS, .priority = launcher->gpu->top_priority};
    cudaError_t result =
        slice->first_column > 0 ? cudaStreamWaitEvent(launcher->stream, pass->selected, 0) : cudaSuccess;
    if (result == cudaSuccess)
        result =
            kernel_launch(&slice->matrix->kernels.table[KERNEL_SELECT], launch, &params, launcher->stream);
    if (result == cudaSuccess && !params.is_last)
        result = cudaEventRecord(pass->selected, launcher->stream);
    return result;
}

static cudaError_t multiply(const struct launcher *launcher, struct device_pass *pass,
                            const struct slice *slice, bool follows_gather) {
    const struct backend_matrix *matrix = slice->matrix;
    uint32_t pitch = round_up(slice->columns, COLUMN_ALIGNMENT);
    struct product product = {.kernels = &matrix->kernels,
                              .a = pass->a,
                              .a_rows = SIZING_A_BYTES / matrix->shape.row_bytes,
                              .b = matrix->b + (uint64_t)slice->first_column * matrix->shape.row_bytes,
                              .row_bytes = matrix->shape.row_bytes,
                              .finish = weights_finish(matrix, slice->first_column, slice->columns),
                              .workspace = launcher->memory + SCORES_BYTES + SUMMARIES_BYTES,
                              .follows_gather = follows_gather};
    product.finish.has_dense_rows = slice->dense_rows > 0;
    product.finish.shifts = pass->converts ? pass->shifts : 0;
    if (is_staged(pass, slice)) {
        product.finish.rows =
            packed_results(launcher->memory, slice->rows, slice->first_column, pitch, pass->common_output);
        cudaError_t result =
            method_launch(launcher->gpu, choose_staged(pass, slice, pitch), &product, launcher->stream);
        return result != cudaSuccess ? result : copy_out(launcher, slice, &product.finish.rows);
    }

    bool selects = slice->dense_rows < slice->rows;
    product.finish.rows = pass->rows;
    if (selects)
        product.finish.selection = (struct selection){.scores = launcher->memory,
                                                      .summaries = launcher->memory + SCORES_BYTES,
                                                      .thresholds = pass->thresholds,
                                                      .pitch = pitch};
    cudaError_t result =
        method_launch(launcher->gpu, plan_own(matrix->plan, slice->rows), &product, launcher->stream);
    return result != cudaSuccess || !selects ? result
                                             : select_rows(launcher, pass, slice, product.finish.selection);
}

/* Only the gather brings the table of rows to the device, so several segments need it unless they are staged.
 */
static bool is_gathered(const struct device_pass *pass, const struct slice *slice, bool alone) {
    bool needs_table = slice->segment_count > 1 && !(slice_is_last(slice) && is_staged(pass, slice));
    return needs_table || !pass_prefers_copies(pass, slice, alone);
}

/* `pass->arrived` is what the pass's later slices wait for: its rows, and the thresholds of a short first
 * slice too. */
static cudaError_t launch_first(const struct launcher *launcher, struct device_pass *pass,
                                const struct slice *slice, bool alone) {
    pass_describe(pass, slice);
    bool gathered = is_gathered(pass, slice, alone);
    cudaError_t result =
        gathered ? pass_gather(pass, slice, launcher->stream) : pass_copy(pass, slice, launcher->stream);
    if (result == cudaSuccess && !slice_is_last(slice))
        result = cudaEventRecord(pass->arrived, launcher->stream);
    if (result == cudaSuccess)
        result = multiply(launcher, pass, slice, gathered && alone && slice_is_last(slice));
    if (result == cudaSuccess && sizing_finds_thresholds(slice))
        result = cudaEventRecord(pass->arrived, launcher->stream);
    return result;
}

static cudaError_t launch_later(const struct launcher *launcher, struct device_pass *pass,
                                const struct slice *slice) {
    cudaError_t result = cudaStreamWaitEvent(launcher->stream, pass->arrived, 0);
    return result != cudaSuccess ? result : multiply(launcher, pass, slice, false);
}

cudaError_t launcher_run(struct launcher *launcher, struct device_pass *pass, const struct slice *slice,
                         bool alone) {
    cudaError_t result = slice->first_column == 0 ? launch_first(launcher, pass, slice, alone)
                                                  : launch_later(launcher, pass, slice);
    return result != cudaSuccess ? result : launcher_flag_after(launcher, launcher->stream);
}

cudaError_t launcher_flag_after(struct launcher *launcher, cudaStream_t stream) {
    return (cudaError_t)launcher->gpu->driver.cuStreamWriteValue32(
        stream, (uintptr_t)launcher->flag, ++launcher->launched, CU_STREAM_WRITE_VALUE_DEFAULT);
}

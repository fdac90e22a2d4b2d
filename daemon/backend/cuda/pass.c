#include "daemon/backend/cuda/pass.h"

#include <sys/param.h>

#include "daemon/backend/cuda/buffers.h"

enum {
    STATE_BYTES = SELECT_LISTS_BYTES + SIZING_SLICED_ROWS * SELECT_STATE_BYTES,
    TABLE_BYTES = BACKEND_PASS_ROWS * sizeof(struct row_entry),
    ROW_WORDS_BYTES = BACKEND_PASS_ROWS * sizeof(uint32_t),
    MEMORY_BYTES = SIZING_A_BYTES + STATE_BYTES + TABLE_BYTES + 2 * ROW_WORDS_BYTES,
};

/* The most that is gathered rather than copied, on an idle link and on a busy one. */
enum { IDLE_GATHER_BYTES = 1 << 20, BUSY_GATHER_BYTES = 64 << 10 };
enum { GATHER_BLOCKS = 256 }; /* enough to fill the link */

_Static_assert(OUTPUT_LOGSUMEXP - OUTPUT_SUM == REDUCE_LOGSUMEXP - REDUCE_SUM, "reductions are in one order");
_Static_assert(SELECT_LISTS_BYTES >= sizeof(uint64_t) * SELECT_RANKS_PER_RESULT * BACKEND_PASS_RESULTS,
               "select_rows has room for a pass's lists");

bool pass_open(struct device_pass *pass, struct gpu *gpu, struct error *error) {
    pass->gpu = gpu;
    if (!gpu_allocate(gpu, MEMORY_BYTES, 0, &pass->a, error))
        return false;
    pass->state = pass->a + SIZING_A_BYTES;
    pass->table = pass->state + STATE_BYTES;
    pass->thresholds = pass->table + TABLE_BYTES;
    pass->shifts = pass->thresholds + ROW_WORDS_BYTES;
    return gpu_allocate_host(TABLE_BYTES, (void **)&pass->host_table, error) &&
           gpu_check(cudaEventCreateWithFlags(&pass->arrived, cudaEventDisableTiming), "creating an event",
                     error) &&
           gpu_check(cudaEventCreateWithFlags(&pass->selected, cudaEventDisableTiming), "creating an event",
                     error);
}

void pass_close(struct device_pass *pass) {
    if (pass->arrived != NULL)
        (void)cudaEventDestroy(pass->arrived);
    if (pass->selected != NULL)
        (void)cudaEventDestroy(pass->selected);
    if (pass->host_table != NULL)
        (void)cudaFreeHost(pass->host_table);
    gpu_free(pass->gpu, pass->a, MEMORY_BYTES);
}

static enum row_output output_of(const struct product_options *options) {
    if (options->top_k != 0)
        return OUTPUT_TOP_K;
    if (options->reduce != REDUCE_NONE)
        return (enum row_output)(OUTPUT_SUM + (options->reduce - REDUCE_SUM));
    return (enum row_output)value_type_of(options->out_dtype);
}

struct row_map segment_rows(const struct segment *segment, const struct backend_matrix *matrix) {
    const struct product_options *options = &segment->options;
    return (struct row_map){.first = {.a = buffer_address(segment->a),
                                      .c = buffer_address(segment->c),
                                      .indices = options->top_k != 0 ? buffer_address(segment->indices) : 0,
                                      .top_k = options->top_k,
                                      .output = output_of(options),
                                      .a_type = value_type_of(options->a_dtype)},
                            .a_step_bytes = dtype_bytes(options->a_dtype) * matrix->k,
                            .c_step_bytes =
                                dtype_bytes(options->out_dtype) * product_columns(options, matrix->n),
                            .count = segment->rows};
}

void slice_list_rows(const struct slice *slice, struct row_entry *table) {
    for (uint32_t i = 0; i < slice->segment_count; i++) {
        struct row_map map = segment_rows(&slice->segments[i], slice->matrix);
        for (uint32_t row = 0; row < map.count; row++) {
            *table++ = map.first;
            map.first.a += map.a_step_bytes;
            map.first.c += map.c_step_bytes;
            map.first.indices += map.c_step_bytes;
        }
    }
}

bool slice_converts(const struct slice *slice) {
    for (uint32_t i = 0; i < slice->segment_count; i++)
        if (slice->segments[i].options.a_dtype != slice->matrix->shape.dtype)
            return true;
    return false;
}

void pass_describe(struct device_pass *pass, const struct slice *slice) {
    pass->rows = segment_rows(slice->segments, slice->matrix);
    pass->converts = slice_converts(slice);
    pass->common_output = slice->dense_rows == slice->rows ? pass->rows.first.output : OUTPUT_NONE;
    if (slice->segment_count == 1)
        return;

    pass->rows.table = pass->table;
    pass->rows.count = slice->rows;
    slice_list_rows(slice, pass->host_table);
    for (uint32_t i = 1; i < slice->segment_count; i++)
        if (output_of(&slice->segments[i].options) != pass->common_output)
            pass->common_output = OUTPUT_NONE;
}

/* The copy engine fills the link better, but starts later, and can neither round, pad nor clear thresholds.
 */
bool pass_prefers_copies(const struct device_pass *pass, const struct slice *slice, bool alone) {
    const struct backend_matrix *matrix = slice->matrix;
    return !pass->converts && !matrix->normalize && matrix->k == shape_k(matrix->shape) &&
           slice->dense_rows == slice->rows && slice->segment_count <= PASS_COPIES_MAX &&
           slice->rows * matrix->shape.row_bytes > (alone ? IDLE_GATHER_BYTES : BUSY_GATHER_BYTES);
}

cudaError_t pass_copy(const struct device_pass *pass, const struct slice *slice, cudaStream_t stream) {
    uint64_t to = pass->a;
    cudaError_t result = cudaSuccess;
    for (uint32_t i = 0; i < slice->segment_count && result == cudaSuccess; i++) {
        size_t bytes = (size_t)slice->segments[i].rows * slice->matrix->shape.row_bytes;
        result = cudaMemcpyAsync(gpu_pointer(to), gpu_pointer(buffer_address(slice->segments[i].a)), bytes,
                                 cudaMemcpyDefault, stream);
        to += bytes;
    }
    return result;
}

cudaError_t pass_gather(const struct device_pass *pass, const struct slice *slice, cudaStream_t stream) {
    const struct backend_matrix *matrix = slice->matrix;
    struct gather_params params = {.rows = pass->rows,
                                   .a = pass->a,
                                   .table_copy = pass->table,
                                   .thresholds = pass->thresholds,
                                   .shifts = pass->shifts,
                                   .format = weights_row_format(matrix)};
    if (params.rows.table != 0)
        params.rows.table = (uintptr_t)pass->host_table;
    bool is_whole = needs_whole_row(params.format, pass->converts ? VALUES_F32 : params.format.type);
    uint32_t parts =
        MIN(divide_up(shape_k(matrix->shape), GATHER_BLOCK_K), divide_up(GATHER_BLOCKS, slice->rows));
    struct launch launch = {
        .blocks_x = slice->rows, .blocks_y = is_whole ? 1 : parts, .threads = GATHER_THREADS};
    return kernel_launch(&matrix->kernels.table[KERNEL_GATHER], launch, &params, stream);
}

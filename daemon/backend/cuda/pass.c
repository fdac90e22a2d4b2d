#include "daemon/backend/cuda/pass.h"

#include <string.h>
#include <sys/param.h>

#include "daemon/backend/cuda/buffers.h"

enum {
    STATE_BYTES = SELECT_LISTS_BYTES + SIZING_SLICED_ROWS * SELECT_STATE_BYTES,
    TABLE_BYTES = BACKEND_PASS_ROWS * sizeof(struct row_entry),
    MEMORY_BYTES = SIZING_A_BYTES + STATE_BYTES + TABLE_BYTES + BACKEND_PASS_ROWS * sizeof(uint32_t),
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
    return gpu_allocate_host(sizeof *pass->notes, (void **)&pass->notes, error) &&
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
    if (pass->notes != NULL)
        (void)cudaFreeHost(pass->notes);
    gpu_free(pass->gpu, pass->a, MEMORY_BYTES);
}

static enum row_output output_of(const struct product_options *options) {
    if (options->top_k != 0)
        return OUTPUT_TOP_K;
    if (options->reduce != REDUCE_NONE)
        return (enum row_output)(OUTPUT_SUM + (options->reduce - REDUCE_SUM));
    return options->out_dtype == DTYPE_F32 ? OUTPUT_F32 : OUTPUT_NARROW;
}

static struct row_map map_of(const struct segment *segment, const struct backend_matrix *matrix) {
    const struct product_options *options = &segment->options;
    return (struct row_map){.first = {.a = buffer_address(segment->a),
                                      .c = buffer_address(segment->c),
                                      .indices = options->top_k != 0 ? buffer_address(segment->indices) : 0,
                                      .top_k = options->top_k,
                                      .output = output_of(options),
                                      .a_is_f32 = options->a_dtype == DTYPE_F32},
                            .a_step_bytes = dtype_bytes(options->a_dtype) * matrix->k,
                            .c_step_bytes =
                                dtype_bytes(options->out_dtype) * product_columns(options, matrix->n),
                            .count = segment->rows};
}

void pass_describe(struct device_pass *pass, const struct slice *slice) {
    pass->rows = map_of(slice->segments, slice->matrix);
    pass->has_f32 = pass->rows.first.a_is_f32;
    pass->common_output = slice->dense_rows == slice->rows ? pass->rows.first.output : OUTPUT_NONE;
    if (slice->segment_count == 1)
        return;

    pass->rows.table = pass->table;
    pass->rows.count = slice->rows;
    struct row_entry *next = pass->notes->table;
    for (uint32_t i = 0; i < slice->segment_count; i++) {
        struct row_map map = map_of(&slice->segments[i], slice->matrix);
        pass->has_f32 |= map.first.a_is_f32;
        if (map.first.output != pass->common_output)
            pass->common_output = OUTPUT_NONE;
        for (uint32_t row = 0; row < map.count; row++) {
            *next++ = map.first;
            map.first.a += map.a_step_bytes;
            map.first.c += map.c_step_bytes;
            map.first.indices += map.c_step_bytes;
        }
    }
}

/* The copy engine fills the link better, but starts later, and can neither round, pad nor clear thresholds.
 */
bool pass_prefers_copies(const struct device_pass *pass, const struct slice *slice, bool alone) {
    const struct backend_matrix *matrix = slice->matrix;
    return !pass->has_f32 && !matrix->normalize && matrix->k == matrix->shape.pitch &&
           slice->dense_rows == slice->rows && slice->segment_count <= PASS_COPIES_MAX &&
           2ULL * slice->rows * matrix->k > (alone ? IDLE_GATHER_BYTES : BUSY_GATHER_BYTES);
}

cudaError_t pass_copy(const struct device_pass *pass, const struct slice *slice, cudaStream_t stream) {
    uint64_t to = pass->a;
    cudaError_t result = cudaSuccess;
    for (uint32_t i = 0; i < slice->segment_count && result == cudaSuccess; i++) {
        size_t bytes = 2ULL * slice->segments[i].rows * slice->matrix->k;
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
                                   .overflowed = (uintptr_t)pass->notes->overflowed,
                                   .k = matrix->k,
                                   .pitch = matrix->shape.pitch,
                                   .bf16 = matrix->shape.dtype == DTYPE_BF16,
                                   .normalize = matrix->normalize};
    if (params.rows.table != 0)
        params.rows.table = (uintptr_t)pass->notes->table;
    uint32_t parts = MIN(divide_up(params.pitch, GATHER_BLOCK_K), divide_up(GATHER_BLOCKS, slice->rows));
    struct launch launch = {
        .blocks_x = slice->rows, .blocks_y = matrix->normalize ? 1 : parts, .threads = GATHER_THREADS};
    return kernel_launch(&matrix->kernels.table[KERNEL_GATHER], launch, &params, stream);
}

void pass_conclude(struct device_pass *pass, const struct slice *slice) {
    if (!pass->has_f32)
        return;
    const uint8_t *flags = pass->notes->overflowed;
    for (uint32_t i = 0; i < slice->segment_count; flags += slice->segments[i++].rows)
        (void)flags;
    memset(pass->notes->overflowed, 0, slice->rows);
}

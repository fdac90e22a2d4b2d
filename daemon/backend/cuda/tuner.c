#include "daemon/backend/cuda/tuner.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

enum { VALUES_TO_COMPARE = 65536, REPEATS_MAX = 31, SWEEP_THREADS = 256 };

static struct launch sweep(uint64_t count) {
    return (struct launch){.blocks_x = (uint32_t)MIN(count / SWEEP_THREADS / 8 + 1, 1 << 16),
                           .threads = SWEEP_THREADS};
}

static enum row_output narrow_output(const struct tuner *tuner) {
    return (enum row_output)value_type_of(tuner->shape.dtype);
}

static cudaError_t fill(const struct tuner *tuner, uint64_t to, uint32_t rows, uint64_t seed) {
    struct fill_params params = {.to = to,
                                 .count = (uint64_t)rows * shape_k(tuner->shape),
                                 .seed = seed,
                                 .bf16 = tuner->shape.dtype == DTYPE_BF16};
    return kernel_launch(&tuner->kernels->table[KERNEL_FILL], sweep(params.count), &params,
                         tuner->gpu->loader_stream);
}

static cudaError_t compute_reference(const struct tuner *tuner) {
    struct product product = tuner_product(tuner, tuner->rows);
    struct tile_params params = {
        .finish = product.finish, .a = product.a, .b = product.b, .row_bytes = product.row_bytes};
    params.finish.rows = packed_results(tuner->reference, tuner->rows, 0, tuner->shape.columns, OUTPUT_F32);
    struct launch launch = {
        .blocks_x = tuner->shape.columns / 64, .blocks_y = tuner->rows / 8, .threads = 128};
    return kernel_launch(&tuner->kernels->table[KERNEL_REFERENCE], launch, &params,
                         tuner->gpu->loader_stream);
}

bool tuner_open(struct tuner *tuner, struct gpu *gpu, const struct kernels *kernels,
                struct padded_shape shape, uint32_t rows, struct error *error) {
    *tuner = (struct tuner){.gpu = gpu, .kernels = kernels, .shape = shape, .rows = rows};
    size_t a_bytes = (size_t)rows * shape.row_bytes;
    size_t b_bytes = (size_t)shape.columns * shape.row_bytes;
    size_t c_bytes = 4ULL * rows * shape.columns;
    tuner->memory_bytes = a_bytes + b_bytes + 2 * c_bytes + LT_WORKSPACE_BYTES + sizeof(uint32_t);
    if (!gpu_allocate(gpu, tuner->memory_bytes, 0, &tuner->memory, error))
        return false;
    tuner->a = tuner->memory;
    tuner->b = tuner->a + a_bytes;
    tuner->reference = tuner->b + b_bytes;
    tuner->results = tuner->reference + c_bytes;
    tuner->workspace = tuner->results + c_bytes;
    tuner->unlike = tuner->workspace + LT_WORKSPACE_BYTES;

    const char *doing = "preparing to try kernels";
    return gpu_check(cudaStreamCreateWithFlags(&tuner->capture_stream, cudaStreamNonBlocking), doing,
                     error) &&
           gpu_check(cudaEventCreate(&tuner->began), doing, error) &&
           gpu_check(cudaEventCreate(&tuner->ended), doing, error) &&
           gpu_check(fill(tuner, tuner->a, rows, 1), doing, error) &&
           gpu_check(fill(tuner, tuner->b, shape.columns, 2), doing, error) &&
           gpu_check(compute_reference(tuner), doing, error);
}

void tuner_close(struct tuner *tuner) {
    if (tuner->capture_stream != NULL)
        (void)cudaStreamDestroy(tuner->capture_stream);
    if (tuner->began != NULL)
        (void)cudaEventDestroy(tuner->began);
    if (tuner->ended != NULL)
        (void)cudaEventDestroy(tuner->ended);
    gpu_free(tuner->gpu, tuner->memory, tuner->memory_bytes);
}

struct product tuner_product(const struct tuner *tuner, uint32_t rows) {
    return (struct product){.kernels = tuner->kernels,
                            .a = tuner->a,
                            .a_rows = tuner->rows,
                            .b = tuner->b,
                            .row_bytes = tuner->shape.row_bytes,
                            .finish = {.rows = packed_results(tuner->results, rows, 0, tuner->shape.columns,
                                                              narrow_output(tuner)),
                                       .columns = tuner->shape.columns,
                                       .has_dense_rows = true,
                                       .type = value_type_of(tuner->shape.dtype)},
                            .workspace = tuner->workspace};
}

/* Runs the method `rounds` times on fresh rows, into results that were all NaN, and counts the wrong ones. */
static cudaError_t count_unlike(const struct tuner *tuner, const struct method *method, uint32_t rows,
                                uint32_t rounds, enum row_output output, uint32_t *unlike) {
    cudaStream_t stream = tuner->gpu->loader_stream;
    struct product product = tuner_product(tuner, rows);
    product.finish.rows = packed_results(tuner->results, rows, 0, tuner->shape.columns, output);
    struct compare_params params = {.candidate = tuner->results,
                                    .reference = tuner->reference,
                                    .count = (uint64_t)rounds * rows * tuner->shape.columns,
                                    .unlike = tuner->unlike,
                                    .is_f32 = output == OUTPUT_F32,
                                    .bf16 = output == OUTPUT_BF16};
    size_t round_bytes = rows * product.finish.rows.c_step_bytes;

    cudaError_t result = cudaMemsetAsync(gpu_pointer(tuner->results), 0xff, rounds * round_bytes, stream);
    if (result == cudaSuccess)
        result = cudaMemsetAsync(gpu_pointer(tuner->unlike), 0, sizeof *unlike, stream);
    for (uint32_t round = 0; round < rounds && result == cudaSuccess; round++) {
        result = method_launch(tuner->gpu, method, &product, stream);
        product.a += (uint64_t)rows * product.row_bytes;
        product.finish.rows.first.c += round_bytes;
    }
    if (result == cudaSuccess)
        result = kernel_launch(&tuner->kernels->table[KERNEL_COMPARE], sweep(params.count), &params, stream);
    if (result == cudaSuccess)
        result = cudaMemcpyAsync(unlike, gpu_pointer(tuner->unlike), sizeof *unlike, cudaMemcpyDeviceToHost,
                                 stream);
    cudaError_t waited = cudaStreamSynchronize(stream);
    return waited != cudaSuccess ? waited : result;
}

/* Our kernels show their f32 accumulators, where another order changes most values, and then their rounded
 * results, which may leave by another way. cuBLASLt is seen only after rounding, which hides all but one
 * difference in a hundred, or in a thousand in bf16, so it shows many more. */
bool tuner_check(struct tuner *tuner, const struct method *method, uint32_t rows, bool *same,
                 struct error *error) {
    bool is_cublas = method->cublas != NULL;
    uint32_t round_values = rows * tuner->shape.columns;
    uint32_t wanted = tuner->shape.dtype == DTYPE_BF16 ? 8 * VALUES_TO_COMPARE : VALUES_TO_COMPARE;
    uint32_t rounds = is_cublas ? divide_up(wanted, round_values) : 1;
    uint32_t unlike = 0;
    *same = false;
    if (rounds * rows > tuner->rows)
        return true;
    cudaError_t result = is_cublas ? cudaSuccess : count_unlike(tuner, method, rows, 1, OUTPUT_F32, &unlike);
    if (result == cudaSuccess && unlike == 0)
        result = count_unlike(tuner, method, rows, rounds, narrow_output(tuner), &unlike);
    *same = result == cudaSuccess && unlike == 0;
    return gpu_check(result, "trying a kernel", error);
}

static cudaError_t record(cudaStream_t stream, tuner_work *work, void *context, int calls,
                          cudaGraphExec_t *runnable) {
    cudaError_t result = cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
    if (result != cudaSuccess)
        return result;
    for (int call = 0; call < calls && result == cudaSuccess; call++)
        result = work(context, call, stream);
    cudaGraph_t graph = NULL;
    cudaError_t ended = cudaStreamEndCapture(stream, &graph);
    if (result == cudaSuccess)
        result = ended != cudaSuccess ? ended : cudaGraphInstantiate(runnable, graph, 0);
    if (graph != NULL)
        (void)cudaGraphDestroy(graph);
    return result;
}

static cudaError_t replay(const struct tuner *tuner, cudaGraphExec_t runnable, float *time_ms) {
    cudaStream_t stream = tuner->gpu->loader_stream;
    /* The first run keeps the device busy while the second is submitted. */
    cudaError_t result = cudaGraphLaunch(runnable, stream);
    if (result == cudaSuccess)
        result = cudaEventRecord(tuner->began, stream);
    if (result == cudaSuccess)
        result = cudaGraphLaunch(runnable, stream);
    if (result == cudaSuccess)
        result = cudaEventRecord(tuner->ended, stream);
    if (result == cudaSuccess)
        result = cudaEventSynchronize(tuner->ended);
    return result != cudaSuccess ? result : cudaEventElapsedTime(time_ms, tuner->began, tuner->ended);
}

static int ascending(const void *first, const void *second) {
    return (*(const float *)first > *(const float *)second) -
           (*(const float *)first < *(const float *)second);
}

bool tuner_time(struct tuner *tuner, tuner_work *work, void *context, int calls, int repeats, float *time_us,
                struct error *error) {
    float times_ms[REPEATS_MAX] = {0};
    repeats = MIN(repeats, REPEATS_MAX);
    cudaGraphExec_t runnable = NULL;
    cudaError_t result = record(tuner->capture_stream, work, context, calls, &runnable);
    for (int i = 0; i < repeats && result == cudaSuccess; i++) {
        result = replay(tuner, runnable, &times_ms[i]);
        if (tuner->rests)
            (void)usleep((useconds_t)(times_ms[i] * 4000));
    }
    if (runnable != NULL)
        (void)cudaGraphExecDestroy(runnable);
    qsort(times_ms, (size_t)repeats, sizeof *times_ms, ascending);
    *time_us = times_ms[(repeats - 1) / 2] * 1000 / (float)calls;
    return gpu_check(result, "timing a kernel", error);
}

int tuner_long_run(const struct tuner *tuner, uint32_t rows) {
    uint64_t multiplies = (uint64_t)MAX(rows, 256) * tuner->shape.columns * shape_k(tuner->shape);
    return (int)MIN(MAX((1ULL << 38) / multiplies, 4), 48);
}

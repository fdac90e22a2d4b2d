#include "daemon/backend/cuda/trial.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

enum { VALUES_TO_COMPARE = 65536, REPEATS_MAX = 31, SWEEP_THREADS = 256 };

static struct launch sweep(uint64_t count) {
    return (struct launch){.blocks_x = (uint32_t)MIN(count / SWEEP_THREADS / 8 + 1, 1 << 16),
                           .threads = SWEEP_THREADS};
}

static cudaError_t fill(const struct trial *trial, uint64_t to, uint32_t rows, uint64_t seed) {
    struct fill_params params = {.to = to,
                                 .count = (uint64_t)rows * trial->panel.pitch,
                                 .seed = seed,
                                 .bf16 = trial->panel.dtype == DTYPE_BF16};
    return kernel_launch(&trial->kernels->table[KERNEL_FILL], sweep(params.count), &params,
                         trial->gpu->loader_stream);
}

static cudaError_t compute_reference(const struct trial *trial) {
    struct product product = trial_product(trial, trial->rows);
    struct tile_params params = {
        .finish = product.finish, .a = product.a, .b = product.b, .pitch = product.pitch};
    params.finish.rows = packed_results(trial->reference, trial->rows, 0, trial->panel.columns, OUTPUT_F32);
    struct launch launch = {
        .blocks_x = trial->panel.columns / 64, .blocks_y = trial->rows / 8, .threads = 128};
    return kernel_launch(&trial->kernels->table[KERNEL_REFERENCE], launch, &params,
                         trial->gpu->loader_stream);
}

bool trial_open(struct trial *trial, struct gpu *gpu, const struct kernels *kernels, struct panel panel,
                uint32_t rows, struct error *error) {
    *trial = (struct trial){.gpu = gpu, .kernels = kernels, .panel = panel, .rows = rows};
    size_t a_bytes = 2ULL * rows * panel.pitch;
    size_t b_bytes = 2ULL * panel.columns * panel.pitch;
    size_t c_bytes = 4ULL * rows * panel.columns;
    trial->memory_bytes = a_bytes + b_bytes + 2 * c_bytes + LIBRARY_WORKSPACE_BYTES + sizeof(uint32_t);
    if (!gpu_allocate(gpu, trial->memory_bytes, 0, &trial->memory, error))
        return false;
    trial->a = trial->memory;
    trial->b = trial->a + a_bytes;
    trial->reference = trial->b + b_bytes;
    trial->results = trial->reference + c_bytes;
    trial->workspace = trial->results + c_bytes;
    trial->unlike = trial->workspace + LIBRARY_WORKSPACE_BYTES;

    const char *doing = "preparing to try kernels";
    return gpu_check(cudaEventCreate(&trial->began), doing, error) &&
           gpu_check(cudaEventCreate(&trial->ended), doing, error) &&
           gpu_check(fill(trial, trial->a, rows, 1), doing, error) &&
           gpu_check(fill(trial, trial->b, panel.columns, 2), doing, error) &&
           gpu_check(compute_reference(trial), doing, error);
}

void trial_close(struct trial *trial) {
    if (trial->began != NULL)
        (void)cudaEventDestroy(trial->began);
    if (trial->ended != NULL)
        (void)cudaEventDestroy(trial->ended);
    gpu_free(trial->gpu, trial->memory, trial->memory_bytes);
}

struct product trial_product(const struct trial *trial, uint32_t rows) {
    return (struct product){
        .kernels = trial->kernels,
        .a = trial->a,
        .a_rows = trial->rows,
        .b = trial->b,
        .pitch = trial->panel.pitch,
        .finish = {.rows = packed_results(trial->results, rows, 0, trial->panel.columns, OUTPUT_NARROW),
                   .columns = trial->panel.columns,
                   .has_dense_rows = true,
                   .bf16 = trial->panel.dtype == DTYPE_BF16},
        .workspace = trial->workspace};
}

/* Runs the method `rounds` times on fresh rows, into results that were all NaN, and counts the wrong ones. */
static cudaError_t count_unlike(const struct trial *trial, const struct method *method, uint32_t rows,
                                uint32_t rounds, enum row_output output, uint32_t *unlike) {
    cudaStream_t stream = trial->gpu->loader_stream;
    struct product product = trial_product(trial, rows);
    product.finish.rows = packed_results(trial->results, rows, 0, trial->panel.columns, output);
    struct compare_params params = {.candidate = trial->results,
                                    .reference = trial->reference,
                                    .count = (uint64_t)rounds * rows * trial->panel.columns,
                                    .unlike = trial->unlike,
                                    .is_f32 = output == OUTPUT_F32,
                                    .bf16 = product.finish.bf16};
    size_t round_bytes = rows * product.finish.rows.c_step_bytes;

    cudaError_t result = cudaMemsetAsync(gpu_pointer(trial->results), 0xff, rounds * round_bytes, stream);
    if (result == cudaSuccess)
        result = cudaMemsetAsync(gpu_pointer(trial->unlike), 0, sizeof *unlike, stream);
    for (uint32_t round = 0; round < rounds && result == cudaSuccess; round++) {
        result = method_launch(trial->gpu, method, &product, stream);
        product.a += 2ULL * rows * product.pitch;
        product.finish.rows.first.c += round_bytes;
    }
    if (result == cudaSuccess)
        result = kernel_launch(&trial->kernels->table[KERNEL_COMPARE], sweep(params.count), &params, stream);
    if (result == cudaSuccess)
        result = cudaMemcpyAsync(unlike, gpu_pointer(trial->unlike), sizeof *unlike, cudaMemcpyDeviceToHost,
                                 stream);
    cudaError_t waited = cudaStreamSynchronize(stream);
    return waited != cudaSuccess ? waited : result;
}

/* Our kernels show their f32 accumulators, where another order changes most values, and then their rounded
 * results, which may leave by another way. cuBLASLt is seen only after rounding, which hides all but one
 * difference in a hundred, or in a thousand in bf16, so it shows many more. */
bool trial_check(struct trial *trial, const struct method *method, uint32_t rows, bool *same,
                 struct error *error) {
    bool is_library = method->library != NULL;
    uint32_t round_values = rows * trial->panel.columns;
    uint32_t wanted = trial->panel.dtype == DTYPE_BF16 ? 8 * VALUES_TO_COMPARE : VALUES_TO_COMPARE;
    uint32_t rounds = is_library ? divide_up(wanted, round_values) : 1;
    uint32_t unlike = 0;
    *same = false;
    if (rounds * rows > trial->rows)
        return true;
    cudaError_t result = is_library ? cudaSuccess : count_unlike(trial, method, rows, 1, OUTPUT_F32, &unlike);
    if (result == cudaSuccess && unlike == 0)
        result = count_unlike(trial, method, rows, rounds, OUTPUT_NARROW, &unlike);
    *same = result == cudaSuccess && unlike == 0;
    return gpu_check(result, "trying a kernel", error);
}

static cudaError_t record(cudaStream_t stream, trial_work *work, void *context, int calls,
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

static cudaError_t replay(const struct trial *trial, cudaGraphExec_t runnable, float *time_ms) {
    cudaStream_t stream = trial->gpu->loader_stream;
    /* The first run keeps the device busy while the second is submitted. */
    cudaError_t result = cudaGraphLaunch(runnable, stream);
    if (result == cudaSuccess)
        result = cudaEventRecord(trial->began, stream);
    if (result == cudaSuccess)
        result = cudaGraphLaunch(runnable, stream);
    if (result == cudaSuccess)
        result = cudaEventRecord(trial->ended, stream);
    if (result == cudaSuccess)
        result = cudaEventSynchronize(trial->ended);
    return result != cudaSuccess ? result : cudaEventElapsedTime(time_ms, trial->began, trial->ended);
}

static int ascending(const void *first, const void *second) {
    return (*(const float *)first > *(const float *)second) -
           (*(const float *)first < *(const float *)second);
}

bool trial_time(struct trial *trial, trial_work *work, void *context, int calls, int repeats, float *time_us,
                struct error *error) {
    float times_ms[REPEATS_MAX] = {0};
    repeats = MIN(repeats, REPEATS_MAX);
    cudaGraphExec_t runnable = NULL;
    cudaError_t result = record(trial->gpu->loader_stream, work, context, calls, &runnable);
    for (int i = 0; i < repeats && result == cudaSuccess; i++) {
        result = replay(trial, runnable, &times_ms[i]);
        if (trial->rests)
            (void)usleep((useconds_t)(times_ms[i] * 4000));
    }
    if (runnable != NULL)
        (void)cudaGraphExecDestroy(runnable);
    qsort(times_ms, (size_t)repeats, sizeof *times_ms, ascending);
    *time_us = times_ms[(repeats - 1) / 2] * 1000 / (float)calls;
    return gpu_check(result, "timing a kernel", error);
}

int trial_long_run(const struct trial *trial, uint32_t rows) {
    uint64_t multiplies = (uint64_t)MAX(rows, 256) * trial->panel.columns * trial->panel.pitch;
    return (int)MIN(MAX((1ULL << 38) / multiplies, 4), 48);
}

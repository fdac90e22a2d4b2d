#include "bench/cublas_trip.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "clients/cli/histogram.h"
#include "proto/clock.h"
#include "proto/random_matrix.h"

enum {
    WORKSPACE_BYTES = 64 << 20,
    ALGORITHMS_MAX = 32,
    REPLAYS = 5,
    TRIAL_TRIPS = 101,
    TRIAL_ROWS_MAX = 1024, /* above this, the link's noise would hide the kernels' differences */
    DISTINCT_ROWS = 1021,
    SEED_A = 1,
    SEED_B = 2
};

/* Both libraries return 0 for success. */
#define TRY(call)                                                                                            \
    do {                                                                                                     \
        int code_ = (int)(call);                                                                             \
        if (code_ != 0)                                                                                      \
            return error_set(error, STATUS_DEVICE_FAILED, "%s returned %d", #call, code_);                   \
    } while (0)

static size_t a_bytes(const struct trip *trip) {
    return (size_t)trip->m * trip->k * sizeof(uint16_t);
}

static size_t c_bytes(const struct trip *trip) {
    return (size_t)trip->m * trip->n * sizeof(uint16_t);
}

/* Rows repeat after DISTINCT_ROWS, which the hardware cannot exploit and which makes the start quick. */
static bool fill_rows(uint16_t *rows, size_t count, uint32_t k, uint64_t seed, struct error *error) {
    float *values = malloc(k * sizeof *values);
    if (values == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for a row of %u values", k);
    for (size_t row = 0; row < count; row++) {
        if (row >= DISTINCT_ROWS) {
            memcpy(rows + row * k, rows + row % DISTINCT_ROWS * k, k * sizeof *rows);
            continue;
        }
        random_matrix_row(seed, row, k, values);
        dtype_narrow(DTYPE_F16, values, rows + row * k, k);
    }
    free(values);
    return true;
}

static bool open_buffers(struct trip *trip, struct error *error) {
    size_t b_bytes = (size_t)trip->n * trip->k * sizeof(uint16_t);
    TRY(cudaMallocHost((void **)&trip->host_a, a_bytes(trip) > b_bytes ? a_bytes(trip) : b_bytes));
    TRY(cudaMallocHost((void **)&trip->host_c, c_bytes(trip)));
    TRY(cudaMalloc(&trip->a, a_bytes(trip)));
    TRY(cudaMalloc(&trip->b, b_bytes));
    TRY(cudaMalloc(&trip->c, c_bytes(trip)));
    TRY(cudaMalloc(&trip->workspace, WORKSPACE_BYTES));
    if (!fill_rows(trip->host_a, trip->n, trip->k, SEED_B, error))
        return false;
    TRY(cudaMemcpy(trip->b, trip->host_a, b_bytes, cudaMemcpyHostToDevice));
    if (!fill_rows(trip->host_a, trip->m, trip->k, SEED_A, error))
        return false;
    TRY(cudaMemcpy(trip->a, trip->host_a, a_bytes(trip), cudaMemcpyHostToDevice));
    TRY(cudaDeviceSynchronize());
    return true;
}

/* cuBLASLt is column-major, so it computes the transpose of C: B (K x N there) transposed, times A (K x M).
 */
static bool open_library(struct trip *trip, struct error *error) {
    const cublasOperation_t transposed = CUBLAS_OP_T;
    const uint64_t workspace_bytes = WORKSPACE_BYTES;
    TRY(cublasLtCreate(&trip->handle));
    TRY(cublasLtMatmulDescCreate(&trip->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    TRY(cublasLtMatmulDescSetAttribute(trip->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                       sizeof transposed));
    TRY(cublasLtMatrixLayoutCreate(&trip->b_layout, CUDA_R_16F, trip->k, trip->n, trip->k));
    TRY(cublasLtMatmulPreferenceCreate(&trip->preference));
    TRY(cublasLtMatmulPreferenceSetAttribute(trip->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &workspace_bytes, sizeof workspace_bytes));
    return true;
}

bool trip_open(struct trip *trip, uint32_t n, uint32_t k, uint32_t max_m, struct error *error) {
    *trip = (struct trip){.n = n, .k = k, .m = max_m};
    TRY(cudaSetDeviceFlags(cudaDeviceScheduleSpin));
    TRY(cudaStreamCreateWithFlags(&trip->stream, cudaStreamNonBlocking));
    TRY(cudaStreamCreateWithFlags(&trip->second_stream, cudaStreamNonBlocking));
    TRY(cudaEventCreate(&trip->began));
    TRY(cudaEventCreate(&trip->ended));
    return open_buffers(trip, error) && open_library(trip, error);
}

static cublasStatus_t multiply(struct trip *trip, const cublasLtMatmulAlgo_t *algorithm) {
    const float one = 1;
    const float zero = 0;
    return cublasLtMatmul(trip->handle, trip->operation, &one, trip->b, trip->b_layout, trip->a,
                          trip->a_layout, &zero, trip->c, trip->c_layout, trip->c, trip->c_layout, algorithm,
                          trip->workspace, WORKSPACE_BYTES, trip->stream);
}

bool trip_run(struct trip *trip, struct error *error) {
    TRY(cudaMemcpyAsync(trip->a, trip->host_a, a_bytes(trip), cudaMemcpyHostToDevice, trip->stream));
    TRY(multiply(trip, &trip->algorithm));
    TRY(cudaMemcpyAsync(trip->host_c, trip->c, c_bytes(trip), cudaMemcpyDeviceToHost, trip->stream));
    TRY(cudaStreamSynchronize(trip->stream));
    return true;
}

bool trip_copy_both_ways(struct trip *trip, struct error *error) {
    TRY(cudaMemcpyAsync(trip->a, trip->host_a, a_bytes(trip), cudaMemcpyHostToDevice, trip->stream));
    TRY(cudaMemcpyAsync(trip->host_c, trip->c, c_bytes(trip), cudaMemcpyDeviceToHost, trip->second_stream));
    TRY(cudaStreamSynchronize(trip->second_stream));
    TRY(cudaStreamSynchronize(trip->stream));
    return true;
}

static bool time_replays(struct trip *trip, cudaGraphExec_t graph, double *least_us, struct error *error) {
    *least_us = INFINITY;
    for (int i = 0; i < REPLAYS; i++) {
        float ms = 0;
        TRY(cudaEventRecord(trip->began, trip->stream));
        TRY(cudaGraphLaunch(graph, trip->stream));
        TRY(cudaEventRecord(trip->ended, trip->stream));
        TRY(cudaEventSynchronize(trip->ended));
        TRY(cudaEventElapsedTime(&ms, trip->began, trip->ended));
        *least_us = fmin(*least_us, ms * 1e3);
    }
    return true;
}

/* The calls are replayed from a graph, so that the cost of launching does not hide a short kernel's time. */
static bool time_algorithm(struct trip *trip, const cublasLtMatmulAlgo_t *algorithm, double *us,
                           struct error *error) {
    int calls = trip->m > 2048 ? 2 : 24;
    cudaGraph_t captured = NULL;
    cudaGraphExec_t graph = NULL;
    TRY(cudaStreamBeginCapture(trip->stream, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < calls; i++)
        TRY(multiply(trip, algorithm));
    TRY(cudaStreamEndCapture(trip->stream, &captured));
    TRY(cudaGraphInstantiate(&graph, captured, 0));
    if (!time_replays(trip, graph, us, error))
        return false;
    *us /= calls;
    TRY(cudaGraphExecDestroy(graph));
    TRY(cudaGraphDestroy(captured));
    return true;
}

/* A short trip also pays for its algorithm's launches, so the fastest kernel need not give the fastest trip.
 */
static bool time_trips(struct trip *trip, const cublasLtMatmulAlgo_t *algorithm, double *us,
                       struct error *error) {
    static struct histogram latencies;
    memset(&latencies, 0, sizeof latencies);
    struct trip trial = *trip;
    trial.algorithm = *algorithm;
    for (int i = 0; i < TRIAL_TRIPS; i++) {
        uint64_t began_ns = clock_now_ns();
        if (!trip_run(&trial, error))
            return false;
        histogram_add(&latencies, clock_now_ns() - began_ns);
    }
    *us = histogram_quantile_us(&latencies, 0.5);
    return true;
}

static bool choose_algorithm(struct trip *trip, struct error *error) {
    cublasLtMatmulHeuristicResult_t offers[ALGORITHMS_MAX];
    int count = 0;
    TRY(cublasLtMatmulAlgoGetHeuristic(trip->handle, trip->operation, trip->b_layout, trip->a_layout,
                                       trip->c_layout, trip->c_layout, trip->preference, ALGORITHMS_MAX,
                                       offers, &count));
    double least_us = INFINITY;
    for (int i = 0; i < count; i++) {
        /* This first call also loads the kernel, which is best not done during a capture. */
        if (offers[i].state != CUBLAS_STATUS_SUCCESS ||
            multiply(trip, &offers[i].algo) != CUBLAS_STATUS_SUCCESS)
            continue;
        TRY(cudaStreamSynchronize(trip->stream));
        double us = 0;
        if (!(trip->m <= TRIAL_ROWS_MAX ? time_trips : time_algorithm)(trip, &offers[i].algo, &us, error))
            return false;
        if (us < least_us) {
            least_us = us;
            trip->algorithm = offers[i].algo;
        }
    }
    if (isinf(least_us))
        return error_set(error, STATUS_DEVICE_FAILED, "cuBLASLt offers no algorithm for M=%u", trip->m);
    return time_algorithm(trip, &trip->algorithm, &trip->kernel_us, error);
}

/* The last value of the result, in float64. NaN if there is no memory to compute it. */
static double last_value(const struct trip *trip) {
    float *b = malloc(trip->k * sizeof *b);
    if (b == NULL)
        return NAN;
    random_matrix_row(SEED_B, (trip->n - 1) % DISTINCT_ROWS, trip->k, b);
    double sum = 0;
    for (uint32_t i = 0; i < trip->k; i++) {
        uint16_t pair[2] = {trip->host_a[(size_t)(trip->m - 1) * trip->k + i]};
        float values[2];
        dtype_narrow(DTYPE_F16, &b[i], &pair[1], 1);
        dtype_widen(DTYPE_F16, pair, values, 2);
        sum += (double)values[0] * values[1];
    }
    free(b);
    return sum;
}

static bool check_result(struct trip *trip, struct error *error) {
    uint16_t *last = &trip->host_c[(size_t)trip->m * trip->n - 1];
    *last = UINT16_MAX;
    TRY(cudaMemsetAsync(trip->c, 0xff, c_bytes(trip), trip->stream));
    if (!trip_run(trip, error))
        return false;
    float got = 0;
    dtype_widen(DTYPE_F16, last, &got, 1);
    double wanted = last_value(trip);
    if (fabs(got - wanted) <= 0.01 * (sqrt(trip->k) + fabs(wanted)))
        return true;
    return error_set(error, STATUS_DEVICE_FAILED, "at M=%u cuBLASLt gave %g where float64 gives %g", trip->m,
                     got, wanted);
}

bool trip_plan(struct trip *trip, uint32_t m, struct error *error) {
    if (trip->a_layout != NULL) {
        TRY(cublasLtMatrixLayoutDestroy(trip->a_layout));
        TRY(cublasLtMatrixLayoutDestroy(trip->c_layout));
    }
    trip->m = m;
    TRY(cublasLtMatrixLayoutCreate(&trip->a_layout, CUDA_R_16F, trip->k, m, trip->k));
    TRY(cublasLtMatrixLayoutCreate(&trip->c_layout, CUDA_R_16F, trip->n, m, trip->n));
    return choose_algorithm(trip, error) && check_result(trip, error);
}

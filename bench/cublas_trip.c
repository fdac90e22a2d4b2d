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
    TRIES_MIN = 3,
    TRIES_MAX = 101,
    TRIES_NS = 3000000,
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

static const char flag_ptx[] = ".version 7.0\n.target sm_80\n.address_size 64\n"
                               ".entry raise_flag(.param .u64 flag) {\n"
                               "  .reg .u64 at;\n"
                               "  ld.param.u64 at, [flag];\n"
                               "  st.volatile.global.u32 [at], 1;\n"
                               "}\n";

static size_t a_bytes(const struct trip *trip, size_t m) {
    return m * trip->k * dtype_bytes(trip->dtype);
}

static size_t c_bytes(const struct trip *trip, size_t m) {
    return m * trip->n * dtype_bytes(trip->dtype);
}

static cudaDataType_t cuda_type(const struct trip *trip) {
    return trip->dtype == DTYPE_F32 ? CUDA_R_32F : CUDA_R_16F;
}

/* Rows repeat after DISTINCT_ROWS, which the hardware cannot exploit and which makes the start quick. */
static bool upload_rows(struct trip *trip, void *to, size_t count, uint64_t seed, struct error *error) {
    float *values = malloc(trip->k * sizeof *values);
    if (values == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for a row of %u values", trip->k);
    for (size_t row = 0; row < count; row++) {
        char *place = trip->host_a + a_bytes(trip, row);
        if (row >= DISTINCT_ROWS) {
            memcpy(place, trip->host_a + a_bytes(trip, row % DISTINCT_ROWS), a_bytes(trip, 1));
            continue;
        }
        random_matrix_row(seed, row, trip->k, values);
        dtype_narrow(trip->dtype, values, place, trip->k);
    }
    free(values);
    TRY(cudaMemcpy(to, trip->host_a, a_bytes(trip, count), cudaMemcpyHostToDevice));
    return true;
}

static bool open_buffers(struct trip *trip, uint32_t m, struct error *error) {
    TRY(cudaMallocHost((void **)&trip->host_a, a_bytes(trip, m > trip->n ? m : trip->n)));
    TRY(cudaMallocHost((void **)&trip->host_c, c_bytes(trip, m)));
    TRY(cudaMallocHost((void **)&trip->flag, sizeof *trip->flag));
    TRY(cudaMalloc(&trip->a, a_bytes(trip, m)));
    TRY(cudaMalloc(&trip->b, a_bytes(trip, trip->n)));
    TRY(cudaMalloc(&trip->c, c_bytes(trip, m)));
    TRY(cudaMalloc(&trip->workspace, WORKSPACE_BYTES));
    return upload_rows(trip, trip->b, trip->n, SEED_B, error) && upload_rows(trip, trip->a, m, SEED_A, error);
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
    TRY(cublasLtMatrixLayoutCreate(&trip->b_layout, cuda_type(trip), trip->k, trip->n, trip->k));
    TRY(cublasLtMatmulPreferenceCreate(&trip->preference));
    TRY(cublasLtMatmulPreferenceSetAttribute(trip->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &workspace_bytes, sizeof workspace_bytes));
    return true;
}

bool trip_open(struct trip *trip, uint32_t n, uint32_t k, enum dtype dtype, uint32_t max_m,
               struct error *error) {
    *trip = (struct trip){.n = n, .k = k, .dtype = dtype};
    cudaLibrary_t library = NULL;
    TRY(cudaSetDeviceFlags(cudaDeviceScheduleSpin));
    TRY(cudaStreamCreateWithFlags(&trip->stream, cudaStreamNonBlocking));
    TRY(cudaStreamCreateWithFlags(&trip->second_stream, cudaStreamNonBlocking));
    TRY(cudaLibraryLoadData(&library, flag_ptx, NULL, NULL, 0, NULL, NULL, 0));
    TRY(cudaLibraryGetKernel(&trip->raise_flag, library, "raise_flag"));
    return open_buffers(trip, max_m, error) && open_library(trip, error);
}

static bool enqueue(struct trip *trip, unsigned way, struct error *error) {
    const float one = 1;
    const float zero = 0;
    void *c = way & WAY_MAPPED ? trip->host_c : trip->c;
    TRY(cudaMemcpyAsync(trip->a, trip->host_a, a_bytes(trip, trip->m), cudaMemcpyHostToDevice, trip->stream));
    TRY(cublasLtMatmul(trip->handle, trip->operation, &one, trip->b, trip->b_layout, trip->a, trip->a_layout,
                       &zero, c, trip->c_layout, c, trip->c_layout, &trip->ways[way].algorithm,
                       trip->workspace, WORKSPACE_BYTES, trip->stream));
    if (!(way & WAY_MAPPED))
        TRY(cudaMemcpyAsync(trip->host_c, c, c_bytes(trip, trip->m), cudaMemcpyDeviceToHost, trip->stream));
    if (way & WAY_GRAPH)
        TRY(cudaLaunchKernel(trip->raise_flag, (dim3){1, 1, 1}, (dim3){1, 1, 1}, (void *[]){&trip->flag}, 0,
                             trip->stream));
    return true;
}

bool trip_run(struct trip *trip, unsigned way, struct error *error) {
    if (way & WAY_GRAPH) {
        *trip->flag = 0;
        TRY(cudaGraphLaunch(trip->ways[way].graph, trip->stream));
        for (uint32_t spins = 1; __atomic_load_n(trip->flag, __ATOMIC_ACQUIRE) == 0; spins++)
            if (spins % (1U << 28) == 0)
                TRY(cudaStreamSynchronize(trip->stream)); /* a failed graph never raises the flag */
        return true;
    }
    if (!enqueue(trip, way, error))
        return false;
    TRY(cudaStreamSynchronize(trip->stream));
    return true;
}

bool trip_copy_both_ways(struct trip *trip, uint32_t m, struct error *error) {
    TRY(cudaMemcpyAsync(trip->a, trip->host_a, a_bytes(trip, m), cudaMemcpyHostToDevice, trip->stream));
    TRY(cudaMemcpyAsync(trip->host_c, trip->c, c_bytes(trip, m), cudaMemcpyDeviceToHost,
                        trip->second_stream));
    TRY(cudaStreamSynchronize(trip->second_stream));
    TRY(cudaStreamSynchronize(trip->stream));
    return true;
}

static bool use_algorithm(struct trip *trip, unsigned way, cublasLtMatmulAlgo_t algorithm,
                          struct error *error) {
    struct trip_way *own = &trip->ways[way];
    own->algorithm = algorithm;
    /* This first call also loads the kernels, which is best not done during a capture. */
    if (!enqueue(trip, way, error))
        return false;
    TRY(cudaStreamSynchronize(trip->stream));
    if (!(way & WAY_GRAPH))
        return true;
    cudaGraph_t captured = NULL;
    if (own->graph != NULL)
        TRY(cudaGraphExecDestroy(own->graph));
    TRY(cudaStreamBeginCapture(trip->stream, cudaStreamCaptureModeGlobal));
    if (!enqueue(trip, way, error))
        return false;
    TRY(cudaStreamEndCapture(trip->stream, &captured));
    TRY(cudaGraphInstantiate(&own->graph, captured, 0));
    TRY(cudaGraphDestroy(captured));
    return true;
}

static bool time_trips(struct trip *trip, unsigned way, double *us, struct error *error) {
    static struct histogram latencies;
    memset(&latencies, 0, sizeof latencies);
    uint64_t end_ns = clock_now_ns() + TRIES_NS;
    while (latencies.count < TRIES_MIN || (latencies.count < TRIES_MAX && clock_now_ns() < end_ns)) {
        uint64_t began_ns = clock_now_ns();
        if (!trip_run(trip, way, error))
            return false;
        histogram_add(&latencies, clock_now_ns() - began_ns);
    }
    *us = histogram_quantile_us(&latencies, 0.5);
    return true;
}

/* A short trip also pays for its algorithm's launches, so whole trips are timed rather than kernels. */
static bool choose_algorithm(struct trip *trip, unsigned way, struct error *error) {
    cublasLtMatmulHeuristicResult_t offers[ALGORITHMS_MAX];
    int count = 0;
    TRY(cublasLtMatmulAlgoGetHeuristic(trip->handle, trip->operation, trip->b_layout, trip->a_layout,
                                       trip->c_layout, trip->c_layout, trip->preference, ALGORITHMS_MAX,
                                       offers, &count));
    double least_us = INFINITY;
    int best = 0;
    for (int i = 0; i < count; i++) {
        double us = 0;
        if (!use_algorithm(trip, way, offers[i].algo, error) || !time_trips(trip, way, &us, error))
            return false;
        if (us < least_us) {
            least_us = us;
            best = i;
        }
    }
    return count > 0
               ? use_algorithm(trip, way, offers[best].algo, error)
               : error_set(error, STATUS_DEVICE_FAILED, "cuBLASLt offers no algorithm for M=%u", trip->m);
}

/* The last value of the result, in float64. NaN if there is no memory to compute it. */
static double last_value(const struct trip *trip) {
    float *b = malloc(trip->k * sizeof *b);
    if (b == NULL)
        return NAN;
    random_matrix_row(SEED_B, (trip->n - 1) % DISTINCT_ROWS, trip->k, b);
    double sum = 0;
    for (uint32_t i = 0; i < trip->k; i++) {
        float rounded = 0; /* room for either type */
        float a = 0;
        dtype_narrow(trip->dtype, &b[i], &rounded, 1);
        dtype_widen(trip->dtype, &rounded, &b[i], 1);
        dtype_widen(trip->dtype, trip->host_a + a_bytes(trip, trip->m - 1) + i * dtype_bytes(trip->dtype), &a,
                    1);
        sum += (double)a * b[i];
    }
    free(b);
    return sum;
}

static bool check_result(struct trip *trip, unsigned way, struct error *error) {
    char *last = trip->host_c + c_bytes(trip, trip->m) - dtype_bytes(trip->dtype);
    TRY(cudaStreamSynchronize(trip->stream));
    memset(last, 0xff, dtype_bytes(trip->dtype));
    TRY(cudaMemsetAsync(trip->c, 0xff, c_bytes(trip, trip->m), trip->stream));
    if (!trip_run(trip, way, error))
        return false;
    /* The flag can overtake the last results. The timed trips are given the benefit of that. */
    TRY(cudaStreamSynchronize(trip->stream));
    float got = 0;
    dtype_widen(trip->dtype, last, &got, 1);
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
    TRY(cublasLtMatrixLayoutCreate(&trip->a_layout, cuda_type(trip), trip->k, m, trip->k));
    TRY(cublasLtMatrixLayoutCreate(&trip->c_layout, cuda_type(trip), trip->n, m, trip->n));
    for (unsigned way = 0; way < WAYS; way++)
        if (!choose_algorithm(trip, way, error) || !check_result(trip, way, error))
            return false;
    return true;
}

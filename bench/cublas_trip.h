/* The baseline: a product of f16 rows in pinned host memory, done in this process with cuBLASLt as well as it
 * can be. Everything that can be prepared is, so that a trip is copy in, multiply, copy out, synchronise.
 * One thread. */
#ifndef BENCH_CUBLAS_TRIP_H
#define BENCH_CUBLAS_TRIP_H

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include "proto/dtype.h"
#include "proto/status.h"

struct trip {
    uint32_t n, k, m;
    uint16_t *host_a, *host_c;
    void *a, *b, *c, *workspace;
    cudaStream_t stream, second_stream;
    cudaEvent_t began, ended;
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatmulPreference_t preference;
    cublasLtMatrixLayout_t a_layout, b_layout, c_layout;
    cublasLtMatmulAlgo_t algorithm;
    double kernel_us; /* of `algorithm` */
};

/* Fills A and B with normal random values. What it allocates lasts as long as the process. */
MUST_CHECK bool trip_open(struct trip *trip, uint32_t n, uint32_t k, uint32_t max_m, struct error *error);

/* Times every algorithm that the heuristic offers for `m` rows, keeps the fastest, and checks its result. */
MUST_CHECK bool trip_plan(struct trip *trip, uint32_t m, struct error *error);

MUST_CHECK bool trip_run(struct trip *trip, struct error *error);

/* Copies the planned rows in and as many results out at the same time, with no product between. */
MUST_CHECK bool trip_copy_both_ways(struct trip *trip, struct error *error);

#endif

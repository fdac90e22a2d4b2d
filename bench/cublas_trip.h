/* The baseline: a product of rows in pinned host memory, done in this process with cuBLASLt as well as it can
 * be. Everything that can be prepared is. One thread. */
#ifndef BENCH_CUBLAS_TRIP_H
#define BENCH_CUBLAS_TRIP_H

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include "proto/dtype.h"
#include "proto/status.h"

/* A way is a set of these. With neither, a trip is copy in, multiply, copy out, synchronise. */
enum {
    WAY_MAPPED = 1, /* the kernel writes its results straight to host memory */
    WAY_GRAPH = 2,  /* one graph launch, and a spin on a flag that its last kernel raises */
    WAYS = 4,
};

struct trip_way {
    cublasLtMatmulAlgo_t algorithm;
    cudaGraphExec_t graph;
};

struct trip {
    uint32_t n, k, m;
    enum dtype dtype;
    char *host_a, *host_c;
    void *a, *b, *c, *workspace;
    uint32_t *flag;
    cudaKernel_t raise_flag;
    cudaStream_t stream, second_stream;
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatmulPreference_t preference;
    cublasLtMatrixLayout_t a_layout, b_layout, c_layout;
    struct trip_way ways[WAYS];
};

/* Fills A and B with normal random values of f16 or f32. What it allocates lasts as long as the process. */
MUST_CHECK bool trip_open(struct trip *trip, uint32_t n, uint32_t k, enum dtype dtype, uint32_t max_m,
                          struct error *error);

/* For each way, times every algorithm that is offered for `m` rows, keeps the fastest, and checks its result.
 */
MUST_CHECK bool trip_plan(struct trip *trip, uint32_t m, struct error *error);

MUST_CHECK bool trip_run(struct trip *trip, unsigned way, struct error *error);

/* Copies `m` rows in and as many results out at the same time, with no product between. */
MUST_CHECK bool trip_copy_both_ways(struct trip *trip, uint32_t m, struct error *error);

#endif

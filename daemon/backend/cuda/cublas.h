/* cuBLASLt, for one exact shape at a time. Calls are made on the loader thread, and may then run from any. */
#ifndef DAEMON_BACKEND_CUDA_CUBLAS_H
#define DAEMON_BACKEND_CUDA_CUBLAS_H

#include <cublasLt.h>

#include "daemon/backend/cuda/gpu.h"

enum { LT_ALGORITHMS_MAX = 32, LT_WORKSPACE_BYTES = 1 << 20 };

/* C[rows, columns] = A[rows, pitch] · B[columns, pitch]ᵀ, all packed, of one dtype and aligned to 256 bytes.
 */
struct cublas_shape {
    uint32_t rows, columns, pitch;
    enum dtype dtype;
    size_t workspace_bytes;
};

struct cublas_call {
    struct cublas_shape shape;
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, c;
    cublasLtMatmulHeuristicResult_t algorithms[LT_ALGORITHMS_MAX];
    int count;
};

/* Asks for every algorithm on offer, for this height and the one below. NULL if there is none. */
struct cublas_call *cublas_call_create(cublasLtHandle_t handle, struct cublas_shape shape);
void cublas_call_free(struct cublas_call *call);

/* Such an algorithm never keeps the reference order. Others may not, either. */
bool cublas_splits_k(const struct cublas_call *call, int algorithm);

MUST_CHECK cudaError_t cublas_run(const struct cublas_call *call, int algorithm, uint64_t a, uint64_t b,
                                  uint64_t c, uint64_t workspace, cudaStream_t stream);

#endif

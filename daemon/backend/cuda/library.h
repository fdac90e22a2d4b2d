/* cuBLASLt, for one exact shape at a time. Calls are made on the loader thread, and may then run from any. */
#ifndef DAEMON_BACKEND_CUDA_LIBRARY_H
#define DAEMON_BACKEND_CUDA_LIBRARY_H

#include <cublasLt.h>

#include "daemon/backend/cuda/gpu.h"

enum { LIBRARY_ALGORITHMS_MAX = 32, LIBRARY_WORKSPACE_BYTES = 1 << 20 };

/* C[rows, columns] = A[rows, pitch] · B[columns, pitch]ᵀ, all packed, of one dtype and aligned to 256 bytes.
 */
struct library_shape {
    uint32_t rows, columns, pitch;
    enum dtype dtype;
    size_t workspace_bytes;
};

struct library_call {
    struct library_shape shape;
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, c;
    cublasLtMatmulHeuristicResult_t algorithms[LIBRARY_ALGORITHMS_MAX];
    int count;
};

/* Asks for every algorithm on offer, for this height and the one below. NULL if there is none. */
struct library_call *library_call_create(cublasLtHandle_t handle, struct library_shape shape);
void library_call_free(struct library_call *call);

/* Such an algorithm never keeps the reference order. Others may not, either. */
bool library_splits_k(const struct library_call *call, int algorithm);

MUST_CHECK cudaError_t library_run(const struct library_call *call, int algorithm, uint64_t a, uint64_t b,
                                   uint64_t c, uint64_t workspace, cudaStream_t stream);

#endif

#include "daemon/backend/cuda/cublas.h"

#include <stdlib.h>
#include <string.h>

/* cuBLASLt is column-major, so it computes Cᵀ = B·Aᵀ, with B as its transposed first operand. */
static bool describe(struct cublas_call *call) {
    const struct cublas_shape *shape = &call->shape;
    cudaDataType type = shape->dtype == DTYPE_BF16 ? CUDA_R_16BF : CUDA_R_16F;
    cublasOperation_t transposed = CUBLAS_OP_T;
    return cublasLtMatmulDescCreate(&call->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) ==
               CUBLAS_STATUS_SUCCESS &&
           cublasLtMatmulDescSetAttribute(call->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                          sizeof transposed) == CUBLAS_STATUS_SUCCESS &&
           cublasLtMatrixLayoutCreate(&call->b, type, shape->pitch, shape->columns, shape->pitch) ==
               CUBLAS_STATUS_SUCCESS &&
           cublasLtMatrixLayoutCreate(&call->a, type, shape->pitch, shape->rows, shape->pitch) ==
               CUBLAS_STATUS_SUCCESS &&
           cublasLtMatrixLayoutCreate(&call->c, type, shape->columns, shape->rows, shape->columns) ==
               CUBLAS_STATUS_SUCCESS;
}

static void undescribe(const struct cublas_call *call) {
    cublasLtMatrixLayout_t layouts[] = {call->a, call->b, call->c};
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (layouts[i] != NULL)
            (void)cublasLtMatrixLayoutDestroy(layouts[i]);
    if (call->operation != NULL)
        (void)cublasLtMatmulDescDestroy(call->operation);
}

static bool ask(cublasLtHandle_t handle, struct cublas_call *call, cublasLtMatmulPreference_t preference) {
    return cublasLtMatmulAlgoGetHeuristic(handle, call->operation, call->b, call->a, call->c, call->c,
                                          preference, LT_ALGORITHMS_MAX, call->algorithms,
                                          &call->count) == CUBLAS_STATUS_SUCCESS;
}

static void add_algorithm(struct cublas_call *call, const cublasLtMatmulHeuristicResult_t *offer) {
    for (int i = 0; i < call->count; i++)
        if (memcmp(&call->algorithms[i].algo, &offer->algo, sizeof offer->algo) == 0)
            return;
    cublasLtMatmulHeuristicResult_t checked = {0};
    if (call->count < LT_ALGORITHMS_MAX &&
        cublasLtMatmulAlgoCheck(call->handle, call->operation, call->b, call->a, call->c, call->c,
                                &offer->algo, &checked) == CUBLAS_STATUS_SUCCESS &&
        checked.workspaceSize <= call->shape.workspace_bytes)
        call->algorithms[call->count++] = *offer;
}

/* Adds what the heuristic offers for one row less. For a round height it leaves out some of the algorithms
 * that are fastest there, by up to 5%. */
static void add_neighbours(struct cublas_call *call, cublasLtMatmulPreference_t preference) {
    struct cublas_call shorter = {.shape = call->shape};
    shorter.shape.rows--;
    if (shorter.shape.rows > 0 && describe(&shorter) && ask(call->handle, &shorter, preference))
        for (int i = 0; i < shorter.count; i++)
            add_algorithm(call, &shorter.algorithms[i]);
    undescribe(&shorter);
}

static bool find_algorithms(struct cublas_call *call) {
    cublasLtMatmulPreference_t preference = NULL;
    uint64_t workspace_bytes = call->shape.workspace_bytes;
    if (cublasLtMatmulPreferenceCreate(&preference) != CUBLAS_STATUS_SUCCESS)
        return false;
    bool found = cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                      &workspace_bytes,
                                                      sizeof workspace_bytes) == CUBLAS_STATUS_SUCCESS &&
                 ask(call->handle, call, preference);
    if (found)
        add_neighbours(call, preference);
    (void)cublasLtMatmulPreferenceDestroy(preference);
    return found && call->count > 0;
}

struct cublas_call *cublas_call_create(cublasLtHandle_t handle, struct cublas_shape shape) {
    struct cublas_call *call = calloc(1, sizeof *call);
    if (call == NULL)
        return NULL;
    call->handle = handle;
    call->shape = shape;
    if (describe(call) && find_algorithms(call))
        return call;
    cublas_call_free(call);
    return NULL;
}

void cublas_call_free(struct cublas_call *call) {
    if (call != NULL)
        undescribe(call);
    free(call);
}

bool cublas_splits_k(const struct cublas_call *call, int algorithm) {
    int32_t parts = 0;
    size_t written = 0;
    return cublasLtMatmulAlgoConfigGetAttribute(&call->algorithms[algorithm].algo,
                                                CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &parts, sizeof parts,
                                                &written) == CUBLAS_STATUS_SUCCESS &&
           parts > 1;
}

cudaError_t cublas_run(const struct cublas_call *call, int algorithm, uint64_t a, uint64_t b, uint64_t c,
                       uint64_t workspace, cudaStream_t stream) {
    const float one = 1;
    const float zero = 0;
    cublasStatus_t status = cublasLtMatmul(call->handle, call->operation, &one, gpu_pointer(b), call->b,
                                           gpu_pointer(a), call->a, &zero, gpu_pointer(c), call->c,
                                           gpu_pointer(c), call->c, &call->algorithms[algorithm].algo,
                                           gpu_pointer(workspace), call->shape.workspace_bytes, stream);
    if (status == CUBLAS_STATUS_SUCCESS)
        return cudaSuccess;
    cudaError_t cause = cudaGetLastError();
    return cause != cudaSuccess ? cause : cudaErrorNotSupported;
}

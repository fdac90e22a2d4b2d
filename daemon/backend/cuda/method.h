/* The ways to multiply rows that are on the device by some columns of B, and how each is launched. Any
 * thread. */
#ifndef DAEMON_BACKEND_CUDA_METHOD_H
#define DAEMON_BACKEND_CUDA_METHOD_H

#include "daemon/backend/cuda/cublas.h"
#include "daemon/backend/cuda/kernels.h"
#include "daemon/backend/cuda/tiling.h"
#include "kernels/cuda/params.h"

/* cuBLASLt if `cublas` is set, else a warpgroup kernel if `layout` is, else a tile kernel. */
struct method {
    struct block_layout layout;
    const struct cublas_call *cublas;
    int algorithm;
};

/* cuBLASLt does not finish: it takes only narrow, packed results of its own width, and reads and writes its
 * own number of rows, however few `finish` has. */
struct product {
    const struct kernels *kernels;
    uint64_t a;
    uint32_t a_rows; /* that may be read: stale ones load faster than the zeros beyond a tensor's end */
    uint64_t b;      /* the first column's row */
    uint32_t row_bytes;
    struct finish_params finish;
    uint64_t workspace; /* for cuBLASLt */
    bool follows_gather;
};

enum { METHODS_MAX = 1 + TILING_LAYOUTS_MAX, METHOD_NAME_BYTES = 64 };

/* Lists those of our own that are worth timing for this many rows and columns, the tile kernel first. */
size_t method_candidates(const struct gpu *gpu, const struct kernels *kernels, uint32_t rows,
                         uint32_t columns, struct method methods[METHODS_MAX]);

MUST_CHECK cudaError_t method_launch(const struct gpu *gpu, const struct method *method,
                                     const struct product *product, cudaStream_t stream);

const char *method_name(const struct method *method, char name[METHOD_NAME_BYTES]);

/* Results packed `pitch` values to a row, with the slice's first column at `address`. */
static inline struct row_map packed_results(uint64_t address, uint32_t rows, uint32_t first_column,
                                            uint32_t pitch, enum row_output output) {
    uint64_t value_bytes = output == OUTPUT_F32 ? 4 : 2;
    return (struct row_map){.first = {.c = address - first_column * value_bytes, .output = output},
                            .c_step_bytes = pitch * value_bytes,
                            .count = rows};
}

#endif

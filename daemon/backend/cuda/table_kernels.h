/* The kernels for tables, and the one stream that they run on, which keeps writes and searches in order.
 * Opened with the first table; launches are for the engine thread. */
#ifndef DAEMON_BACKEND_CUDA_TABLE_KERNELS_H
#define DAEMON_BACKEND_CUDA_TABLE_KERNELS_H

#include "daemon/backend/cuda/kernels.h"
#include "kernels/cuda/search/params.h"

enum table_kernel {
    TABLE_STORE_ROWS,
    TABLE_FIND_CENTRE,
    TABLE_ROUND_AGAIN,
    TABLE_PREPARE,
    /* From here on, each may start before the one ahead of it ends, and read the table meanwhile. That is
     * safe because a write is a slice of its own, and its kernels let none start early. */
    TABLE_APPLY_FILTERS,
    TABLE_PLAIN_ONE,
    TABLE_PLAIN_MANY,
    TABLE_REFINE,
    TABLE_SCREEN_8, /* the queries in a block, which double from one to the next */
    TABLE_SCREEN_16,
    TABLE_SCREEN_32,
    TABLE_SCREEN_64,
    TABLE_SCREEN_128,
    TABLE_KERNELS
};

struct table_kernels {
    struct gpu *gpu;
    cudaLibrary_t library;
    struct kernel table[TABLE_KERNELS];
    cudaStream_t stream;
    cudaError_t failure; /* the first, after which nothing is launched */
};

/* `kernels` starts zeroed. Close it even if this fails. */
MUST_CHECK bool table_kernels_open(struct table_kernels *kernels, struct gpu *gpu, struct error *error);
void table_kernels_close(struct table_kernels *kernels);

void table_launch(struct table_kernels *kernels, enum table_kernel kernel, struct launch launch,
                  void *params);

#endif

/* The table of handles that every launch goes through. A matrix with an epilogue has a table of its own, in
 * which the kernels that finish a batch are the linked ones. Loaded on the loader thread; launched from any.
 */
#ifndef DAEMON_BACKEND_CUDA_KERNELS_H
#define DAEMON_BACKEND_CUDA_KERNELS_H

#include "daemon/backend/cuda/gpu.h"

enum kernel_id {
    KERNEL_TILE_FEW,
    KERNEL_TILE_MANY,
    KERNEL_RESIDENT,
    KERNEL_WARPGROUP_4, /* the atoms in a stage */
    KERNEL_WARPGROUP_2,
    KERNEL_WARPGROUP_1,
    KERNEL_GATHER, /* from here on, no epilogue changes them */
    KERNEL_SELECT,
    KERNEL_FILL,
    KERNEL_REFERENCE,
    KERNEL_COMPARE,
    KERNEL_COUNT
};

struct kernel {
    cudaKernel_t handle;   /* NULL where this device has no such kernel */
    uint32_t shared_bytes; /* the most dynamic shared memory that a block can have */
    bool can_wait;         /* for the kernel before it; code for sm_80 cannot, on whatever card it runs */
};

struct kernels {
    struct kernel table[KERNEL_COUNT];
    bool is_linked;
    cudaLibrary_t product, support; /* those that this table loaded itself */
};

/* Loads the built-in kernels, and tells `info` what epilogues are to be linked with. */
MUST_CHECK bool kernels_load(struct kernels *kernels, const struct gpu *gpu, struct backend_info *info,
                             struct error *error);
MUST_CHECK bool kernels_load_linked(struct kernels *kernels, const struct kernels *built_in,
                                    const struct gpu *gpu, const void *cubin, struct error *error);
void kernels_unload(struct kernels *kernels);

struct launch {
    uint32_t blocks_x, blocks_y; /* blocks_y may be left 0 for 1 */
    uint32_t threads, shared_bytes;
    int priority;     /* 0 for the stream's */
    bool early;       /* may start while the kernel before it still runs, if it can wait for that */
    bool all_at_once; /* fails unless every block can be resident */
};

MUST_CHECK cudaError_t kernel_launch(const struct kernel *kernel, struct launch launch, void *params,
                                     cudaStream_t stream);

#endif

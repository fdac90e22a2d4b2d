#include "daemon/backend/cuda/table_kernels.h"

#include <sys/param.h>

#include "daemon/backend/cuda/embed.h"

EMBED(search);

/* Shared memory is taken from the L1 cache, in which loads wait while they are in flight. */
enum { DYNAMIC_SHARED_MAX = 144 << 10 };

static const char *const names[TABLE_KERNELS] = {
    [TABLE_STORE_ROWS] = "store_rows",       [TABLE_FIND_CENTRE] = "find_centre",
    [TABLE_ROUND_AGAIN] = "round_again",     [TABLE_PREPARE] = "prepare",
    [TABLE_APPLY_FILTERS] = "apply_filters", [TABLE_PLAIN_ONE] = "plain_one",
    [TABLE_PLAIN_MANY] = "plain_many",       [TABLE_REFINE] = "refine",
    [TABLE_SCREEN_8] = "screen_8",           [TABLE_SCREEN_16] = "screen_16",
    [TABLE_SCREEN_32] = "screen_32",         [TABLE_SCREEN_64] = "screen_64",
    [TABLE_SCREEN_128] = "screen_128",
};

/* Reading the attributes loads the code now, rather than at a launch that might have to wait for it. */
static bool load(struct table_kernels *kernels, enum table_kernel id, struct error *error) {
    struct kernel *kernel = &kernels->table[id];
    struct cudaFuncAttributes attributes;
    if (!gpu_check(cudaLibraryGetKernel(&kernel->handle, kernels->library, names[id]), names[id], error) ||
        !gpu_check(cudaFuncGetAttributes(&attributes, kernel->handle), names[id], error))
        return false;
    kernel->can_wait = attributes.ptxVersion >= 90;
    kernel->shared_bytes = (uint32_t)MIN(DYNAMIC_SHARED_MAX, kernels->gpu->properties.sharedMemPerBlockOptin -
                                                                 attributes.sharedSizeBytes);
    return gpu_check(cudaKernelSetAttributeForDevice(kernel->handle,
                                                     cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                     (int)kernel->shared_bytes, kernels->gpu->ordinal),
                     names[id], error);
}

bool table_kernels_open(struct table_kernels *kernels, struct gpu *gpu, struct error *error) {
    kernels->gpu = gpu;
    if (!gpu_check(cudaLibraryLoadData(&kernels->library, search_image, NULL, NULL, 0, NULL, NULL, 0),
                   "loading kernels", error))
        return false;
    for (enum table_kernel id = 0; id < TABLE_KERNELS; id++)
        if (!load(kernels, id, error))
            return error_prefix(error, "loading the kernel ");
    return gpu_check(
        cudaStreamCreateWithPriority(&kernels->stream, cudaStreamNonBlocking, gpu->top_priority + 2),
        "creating a stream", error);
}

void table_kernels_close(struct table_kernels *kernels) {
    if (kernels->stream != NULL)
        (void)cudaStreamDestroy(kernels->stream);
    if (kernels->library != NULL)
        (void)cudaLibraryUnload(kernels->library);
}

void table_launch(struct table_kernels *kernels, enum table_kernel kernel, struct launch launch,
                  void *params) {
    launch.early = kernel >= TABLE_APPLY_FILTERS;
    if (kernels->failure == cudaSuccess)
        kernels->failure = kernel_launch(&kernels->table[kernel], launch, params, kernels->stream);
}

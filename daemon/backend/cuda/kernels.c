#include "daemon/backend/cuda/kernels.h"

#include <stdio.h>
#include <string.h>

#include "daemon/backend/cuda/embed.h"
#include "daemon/backend/targets.h"

EMBED(product);
EMBED(product_ir);
EMBED(support);

static const char *const names[KERNEL_COUNT] = {
    [KERNEL_TILE_FEW] = "tile_16",
    [KERNEL_TILE_MANY] = "tile_64",
    [KERNEL_RESIDENT] = "resident",
    [KERNEL_WARPGROUP_4] = "warpgroup_4",
    [KERNEL_WARPGROUP_2] = "warpgroup_2",
    [KERNEL_WARPGROUP_1] = "warpgroup_1",
    [KERNEL_GATHER] = "gather",
    [KERNEL_SELECT] = "select_rows",
    [KERNEL_FILL] = "fill",
    [KERNEL_REFERENCE] = "reference",
    [KERNEL_COMPARE] = "compare",
};

static bool is_optional(int id) {
    return id >= KERNEL_WARPGROUP_4 && id < KERNEL_GATHER;
}

/* Reading the attributes loads the code now, rather than at a launch that might have to wait for it. An SM
 * drains before it changes its split between L1 and shared memory, so every kernel asks for the same split.
 */
static bool prepare(struct kernel *kernel, int id, const struct gpu *gpu, struct error *error) {
    struct cudaFuncAttributes attributes;
    if (!gpu_check(cudaFuncGetAttributes(&attributes, kernel->handle), names[id], error))
        return false;
    kernel->can_wait = attributes.ptxVersion >= 90;
    kernel->shared_bytes = (uint32_t)(gpu->properties.sharedMemPerBlockOptin - attributes.sharedSizeBytes);
    return gpu_check(cudaKernelSetAttributeForDevice(kernel->handle,
                                                     cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                     (int)kernel->shared_bytes, gpu->ordinal),
                     names[id], error) &&
           gpu_check(cudaKernelSetAttributeForDevice(kernel->handle,
                                                     cudaFuncAttributePreferredSharedMemoryCarveout,
                                                     cudaSharedmemCarveoutMaxShared, gpu->ordinal),
                     names[id], error);
}

/* Loads kernels `first` to `end`. With `like`, exactly those that it has. */
static bool load(struct kernels *kernels, cudaLibrary_t *library, const void *image, int first, int end,
                 const struct kernels *like, const struct gpu *gpu, struct error *error) {
    if (!gpu_check(cudaLibraryLoadData(library, image, NULL, NULL, 0, NULL, NULL, 0), "loading kernels",
                   error))
        return false;
    for (int id = first; id < end; id++) {
        struct kernel *kernel = &kernels->table[id];
        if (like != NULL && like->table[id].handle == NULL)
            continue;
        cudaError_t result = cudaLibraryGetKernel(&kernel->handle, *library, names[id]);
        if (result == cudaErrorSymbolNotFound && like == NULL && is_optional(id)) {
            (void)cudaGetLastError();
            kernel->handle = NULL;
        } else if (!gpu_check(result, names[id], error) || !prepare(kernel, id, gpu, error)) {
            return error_prefix(error, "loading the kernel ");
        }
    }
    return true;
}

bool kernels_load(struct kernels *kernels, const struct gpu *gpu, struct backend_info *info,
                  struct error *error) {
    info->kernel_ir = product_ir_image;
    info->kernel_ir_bytes = (uintptr_t)product_ir_image_end - (uintptr_t)product_ir_image;
    (void)snprintf(info->link_target, sizeof info->link_target, "sm_%d%da", gpu->properties.major % 100,
                   gpu->properties.minor % 10);
    if (strstr(targets_built(), info->link_target) == NULL)
        info->link_target[strlen(info->link_target) - 1] = '\0';
    return load(kernels, &kernels->product, product_image, 0, KERNEL_GATHER, NULL, gpu, error) &&
           load(kernels, &kernels->support, support_image, KERNEL_GATHER, KERNEL_COUNT, NULL, gpu, error);
}

bool kernels_load_linked(struct kernels *kernels, const struct kernels *built_in, const struct gpu *gpu,
                         const void *cubin, struct error *error) {
    memcpy(kernels->table, built_in->table, sizeof kernels->table);
    kernels->is_linked = true;
    return load(kernels, &kernels->product, cubin, 0, KERNEL_GATHER, built_in, gpu, error);
}

void kernels_unload(struct kernels *kernels) {
    if (kernels->product != NULL)
        (void)cudaLibraryUnload(kernels->product);
    if (kernels->support != NULL)
        (void)cudaLibraryUnload(kernels->support);
}

cudaError_t kernel_launch(const struct kernel *kernel, struct launch launch, void *params,
                          cudaStream_t stream) {
    cudaLaunchAttribute attributes[3];
    unsigned count = 0;
    if (launch.priority != 0)
        attributes[count++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributePriority, .val.priority = launch.priority};
    if (launch.early && kernel->can_wait)
        attributes[count++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                                    .val.programmaticStreamSerializationAllowed = 1};
    if (launch.all_at_once)
        attributes[count++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeCooperative, .val.cooperative = 1};
    cudaLaunchConfig_t config = {.gridDim = {launch.blocks_x, launch.blocks_y != 0 ? launch.blocks_y : 1, 1},
                                 .blockDim = {launch.threads, 1, 1},
                                 .dynamicSmemBytes = launch.shared_bytes,
                                 .stream = stream,
                                 .attrs = attributes,
                                 .numAttrs = count};
    return cudaLaunchKernelExC(&config, kernel->handle, &params);
}

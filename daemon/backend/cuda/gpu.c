#include "daemon/backend/cuda/gpu.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/backend/targets.h"

/* Raised whenever a change to the kernels could change a result's bits. */
enum { NUMERICS_REVISION = 2 };

/* Freed memory up to this much stays with the daemon, so that swapping a matrix needs no new mapping. */
enum { POOL_KEPT_BYTES = 320 << 20 };

/* After these the context is useless, and only a new process helps. */
static bool is_fatal(int result) {
    static const int fatal[] = {214, 226, 700, 702, 709, 710, 714, 715,
                                716, 717, 718, 719, 721, 810, 911, 999};
    for (size_t i = 0; i < COUNT_OF(fatal); i++)
        if (result == fatal[i])
            return true;
    return false;
}

bool gpu_check(int result, const char *doing, struct error *error) {
    if (result == cudaSuccess)
        return true;
    (void)cudaGetLastError();
    enum status status = STATUS_BAD_REQUEST;
    if (result == cudaErrorMemoryAllocation)
        status = STATUS_OVERLOADED;
    else if (is_fatal(result))
        status = STATUS_DEVICE_FAILED;
    return error_set(error, status, "%s: %s (CUDA error %d)", doing, cudaGetErrorString((cudaError_t)result),
                     result);
}

void gpu_note(const struct gpu *gpu, const char *format, ...) {
    if (gpu->note == NULL)
        return;
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    gpu->note(line);
}

void gpu_enter(const struct gpu *gpu) {
    static _Thread_local bool entered;
    if (!entered)
        entered = cudaSetDevice(gpu->ordinal) == cudaSuccess;
}

static bool find_device(struct gpu *gpu, struct error *error) {
    int driver = 0;
    int count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return error_set(error, STATUS_UNAVAILABLE,
                         "no NVIDIA driver is loaded; install one, or pass --backend cpu");
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaErrorInsufficientDriver)
        return error_set(error, STATUS_UNAVAILABLE,
                         "the NVIDIA driver supports CUDA %d.%d and this build needs %d; upgrade it, or pass "
                         "--backend cpu",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (result != cudaSuccess)
        return error_set(error, STATUS_UNAVAILABLE,
                         "no usable GPU: %s; check nvidia-smi, or pass --backend cpu",
                         cudaGetErrorString(result));
    if (gpu->ordinal >= count)
        return error_set(error, STATUS_UNAVAILABLE,
                         "there is no GPU %d, only 0 to %d; choose one with --device, or pass --backend cpu",
                         gpu->ordinal, count - 1);
    if (!gpu_check(cudaGetDeviceProperties(&gpu->properties, gpu->ordinal), "reading the GPU's properties",
                   error))
        return false;
#ifdef MATMULD_SMALL_GPU
    gpu->properties.multiProcessorCount = MIN(gpu->properties.multiProcessorCount, 58);
    gpu->properties.sharedMemPerBlockOptin = 99 << 10;
#endif
    return true;
}

static bool check_targets(const struct gpu *gpu, struct error *error) {
    char device[32];
    (void)snprintf(device, sizeof device, "sm_%d%d", gpu->properties.major, gpu->properties.minor);
    if (targets_judge(device, targets_built(), error) == TARGETS_SUPPORTED)
        return true;
    error->status = STATUS_BAD_REQUEST;
    return error_prefix(error, "GPU %d, %s: ", gpu->ordinal, gpu->properties.name);
}

static bool find_driver_function(const char *name, void **function, struct error *error) {
    enum cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSymbolNotFound;
    if (!gpu_check(cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, &found), name,
                   error))
        return false;
    return found == cudaDriverEntryPointSuccess ||
           error_set(error, STATUS_UNAVAILABLE,
                     "the NVIDIA driver lacks %s; upgrade it, or pass --backend cpu", name);
}

static bool create_pool(struct gpu *gpu, struct error *error) {
    uint64_t kept_bytes = POOL_KEPT_BYTES;
    struct cudaMemPoolProps pool = {.allocType = cudaMemAllocationTypePinned,
                                    .location = {.type = cudaMemLocationTypeDevice, .id = gpu->ordinal}};
    return gpu_check(cudaMemPoolCreate(&gpu->pool, &pool), "creating a memory pool", error) &&
           gpu_check(cudaMemPoolSetAttribute(gpu->pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
                     "setting up the memory pool", error);
}

static bool create_context(struct gpu *gpu, struct error *error) {
    cudaError_t result = cudaSetDevice(gpu->ordinal);
    if (result != cudaSuccess)
        return error_set(error, is_fatal(result) ? STATUS_DEVICE_FAILED : STATUS_UNAVAILABLE,
                         "cannot use GPU %d: %s; check nvidia-smi, or pass --backend cpu", gpu->ordinal,
                         cudaGetErrorString(result));
#define X(name)                                                                                              \
    if (!find_driver_function(#name, (void **)&gpu->driver.name, error))                                     \
        return false;
    GPU_DRIVER_FUNCTIONS(X)
#undef X

    int lowest = 0;
    return gpu_check(cudaDeviceGetStreamPriorityRange(&lowest, &gpu->top_priority),
                     "reading stream priorities", error) &&
           gpu_check(cudaStreamCreateWithPriority(&gpu->loader_stream, cudaStreamNonBlocking, lowest),
                     "creating a stream", error) &&
           (!gpu->properties.memoryPoolsSupported || create_pool(gpu, error));
}

static void describe(const struct gpu *gpu, struct backend_info *info) {
    const struct cudaDeviceProp *properties = &gpu->properties;
    info->name = "cuda";
    info->device_memory = true;
    (void)snprintf(info->device, sizeof info->device, "%.100s", properties->name);
    (void)snprintf(info->arithmetic, sizeof info->arithmetic, "cuda/%.100s/%d", properties->name,
                   NUMERICS_REVISION);
    int used = snprintf(info->device_uuid, sizeof info->device_uuid, "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_field = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        used += snprintf(info->device_uuid + used, sizeof info->device_uuid - (size_t)used, "%s%02x",
                         starts_field ? "-" : "", (unsigned char)properties->uuid.bytes[i]);
    }
}

bool gpu_open(struct gpu *gpu, const struct backend_config *config, struct backend_info *info,
              struct error *error) {
    gpu->ordinal = config->device;
    gpu->note = config->note;
    if (!find_device(gpu, error) || !check_targets(gpu, error) || !create_context(gpu, error))
        return false;
    describe(gpu, info);
    return true;
}

void gpu_close(struct gpu *gpu) {
    if (gpu->pool != NULL)
        (void)cudaMemPoolDestroy(gpu->pool);
    if (gpu->loader_stream != NULL)
        (void)cudaStreamDestroy(gpu->loader_stream);
}

bool gpu_allocate(struct gpu *gpu, size_t bytes, int fill, uint64_t *address, struct error *error) {
    void *memory = NULL;
    char doing[64];
    (void)snprintf(doing, sizeof doing, "allocating %zu MiB on the GPU", (bytes + (1 << 20) - 1) >> 20);
    cudaError_t result = gpu->pool != NULL
                             ? cudaMallocFromPoolAsync(&memory, bytes, gpu->pool, gpu->loader_stream)
                             : cudaMalloc(&memory, bytes);
    if (!gpu_check(result, doing, error)) {
        if (gpu->pool != NULL)
            (void)cudaMemPoolTrimTo(gpu->pool, 0);
        return false;
    }
    *address = (uintptr_t)memory;
    atomic_fetch_add(&gpu->memory_bytes, bytes);
    return gpu_check(cudaMemsetAsync(memory, fill, bytes, gpu->loader_stream), doing, error) &&
           gpu_check(cudaStreamSynchronize(gpu->loader_stream), doing, error);
}

void gpu_free(struct gpu *gpu, uint64_t address, size_t bytes) {
    if (address == 0)
        return;
    (void)(gpu->pool != NULL ? cudaFreeAsync(gpu_pointer(address), gpu->loader_stream)
                             : cudaFree(gpu_pointer(address)));
    (void)cudaStreamSynchronize(gpu->loader_stream); /* which is when the pool gives memory back */
    atomic_fetch_sub(&gpu->memory_bytes, bytes);
}

bool gpu_allocate_host(size_t bytes, void **host, struct error *error) {
    if (!gpu_check(cudaHostAlloc(host, bytes, cudaHostAllocMapped), "allocating pinned memory", error))
        return false;
    memset(*host, 0, bytes);
    return true;
}

/* One CUDA device: the check that this build runs on it, its errors, and its memory.
 * The backend owns the one `struct gpu`. Its fields do not change after gpu_open, except the atomic ones. */
#ifndef DAEMON_BACKEND_CUDA_GPU_H
#define DAEMON_BACKEND_CUDA_GPU_H

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>

#include "daemon/backend/backend.h"
#include "proto/arithmetic.h"

/* Driver functions that the runtime does not wrap. They are looked up, so the module links without a driver.
 */
#define GPU_DRIVER_FUNCTIONS(X)                                                                              \
    X(cuTensorMapEncodeTiled)                                                                                \
    X(cuStreamWriteValue32)                                                                                  \
    X(cuMemGetAllocationGranularity)                                                                         \
    X(cuMemCreate)                                                                                           \
    X(cuMemRelease)                                                                                          \
    X(cuMemAddressReserve)                                                                                   \
    X(cuMemAddressFree)                                                                                      \
    X(cuMemMap)                                                                                              \
    X(cuMemUnmap)                                                                                            \
    X(cuMemSetAccess)                                                                                        \
    X(cuMemExportToShareableHandle)

struct gpu {
    int ordinal;
    struct cudaDeviceProp properties;
    int top_priority;
    struct {
#define X(name) __typeof__(name) *(name);
        GPU_DRIVER_FUNCTIONS(X)
#undef X
    } driver;
    cudaStream_t loader_stream; /* below the engine's streams in priority */
    cudaMemPool_t pool;         /* NULL where the device has none, as on some vGPUs */
    void (*note)(const char *line);

    atomic_uint_least64_t memory_bytes;
    /* Threads in a blocking operation. Many driver calls wait for running kernels, so the resident one
     * leaves. */
    atomic_uint loader_busy;
};

MUST_CHECK bool gpu_open(struct gpu *gpu, const struct backend_config *config, struct backend_info *info,
                         struct error *error);
void gpu_close(struct gpu *gpu);

/* Makes the device current on the calling thread. Cheap after the first time. */
void gpu_enter(const struct gpu *gpu);

/* True on success; otherwise says what failed, with the status that backend.h gives its cause. The driver's
 * result codes have the runtime's numbers, so this takes both. */
MUST_CHECK bool gpu_check(int result, const char *doing, struct error *error);

PRINTF_LIKE(2) void gpu_note(const struct gpu *gpu, const char *format, ...);

/* Any thread that may block. Device memory filled with the byte `fill`. Freeing takes 0 too. */
MUST_CHECK bool gpu_allocate(struct gpu *gpu, size_t bytes, int fill, uint64_t *address, struct error *error);
void gpu_free(struct gpu *gpu, uint64_t address, size_t bytes);

/* Zeroed host memory that the device reaches at the same address. Freed by cudaFreeHost. */
MUST_CHECK bool gpu_allocate_host(size_t bytes, void **host, struct error *error);

static inline void *gpu_pointer(uint64_t address) {
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr): the host never follows it
}

#endif

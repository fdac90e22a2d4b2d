#include "daemon/backend/cuda/buffers.h"

bool buffer_register(struct backend_buffer *buffer, struct error *error) {
    void *address = NULL;
    if (!gpu_check(cudaHostRegister(buffer->host, buffer->bytes, cudaHostRegisterMapped),
                   "pinning host memory", error))
        return false;
    if (!gpu_check(cudaHostGetDevicePointer(&address, buffer->host, 0), "mapping host memory", error)) {
        buffer_unregister(buffer);
        return false;
    }
    buffer->address = (uintptr_t)address;
    return true;
}

void buffer_unregister(struct backend_buffer *buffer) {
    (void)cudaHostUnregister(buffer->host);
}

/* Not on the loader's stream, where it would wait behind a load on another thread. */
static bool map_and_clear(struct gpu *gpu, struct backend_buffer *buffer, CUmemLocation location,
                          struct error *error) {
    const char *doing = "mapping a region on the GPU";
    CUmemAccessDesc access = {.location = location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr address = 0;
    if (!gpu_check(gpu->driver.cuMemAddressReserve(&address, buffer->bytes, 0, 0, 0), doing, error))
        return false;
    buffer->address = address;
    return gpu_check(gpu->driver.cuMemMap(address, buffer->bytes, 0, buffer->handle, 0), doing, error) &&
           gpu_check(gpu->driver.cuMemSetAccess(address, buffer->bytes, &access, 1), doing, error) &&
           gpu_check(cudaMemsetAsync(gpu_pointer(address), 0, buffer->bytes, cudaStreamPerThread), doing,
                     error) &&
           gpu_check(cudaStreamSynchronize(cudaStreamPerThread), doing, error);
}

bool buffer_export(struct gpu *gpu, size_t bytes, struct backend_buffer *buffer, int *fd,
                   struct error *error) {
    const char *doing = "allocating a region on the GPU";
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->ordinal}};
    size_t page_bytes = 0;
    if (!gpu_check(gpu->driver.cuMemGetAllocationGranularity(&page_bytes, &properties,
                                                             CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                   doing, error))
        return false;
    bytes = (bytes + page_bytes - 1) / page_bytes * page_bytes;

    CUmemGenericAllocationHandle handle = 0;
    if (!gpu_check(gpu->driver.cuMemCreate(&handle, bytes, &properties, 0), doing, error))
        return false;
    *buffer = (struct backend_buffer){.bytes = bytes, .handle = handle};
    atomic_fetch_add(&gpu->memory_bytes, bytes);
    if (map_and_clear(gpu, buffer, properties.location, error) &&
        gpu_check(
            gpu->driver.cuMemExportToShareableHandle(fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
            "exporting a region on the GPU", error))
        return true;
    buffer_withdraw(gpu, buffer);
    return false;
}

/* The memory itself lasts until every process that imported it lets go. */
void buffer_withdraw(struct gpu *gpu, struct backend_buffer *buffer) {
    if (buffer->address != 0) {
        (void)gpu->driver.cuMemUnmap(buffer->address, buffer->bytes);
        (void)gpu->driver.cuMemAddressFree(buffer->address, buffer->bytes);
    }
    (void)gpu->driver.cuMemRelease(buffer->handle);
    atomic_fetch_sub(&gpu->memory_bytes, buffer->bytes);
}

/* The CUDA module's one exported function, and backend.h's operations in terms of its parts. */
#include <stdlib.h>

#include "daemon/backend/cuda/buffers.h"
#include "daemon/backend/cuda/pipeline.h"
#include "daemon/backend/cuda/sizing.h"
#include "daemon/backend/cuda/tables.h"

struct cuda_backend {
    struct backend backend;
    struct gpu gpu;
    struct kernels kernels;
    struct planner planner;
    struct pipeline pipeline;
    struct gpu_tables tables;
};

static struct cuda_backend *cuda_of(const struct backend *backend) {
    return (struct cuda_backend *)backend;
}

/* These two bracket each of the loader's operations. */
static struct cuda_backend *take_device(struct backend *backend) {
    struct cuda_backend *cuda = cuda_of(backend);
    gpu_enter(&cuda->gpu);
    atomic_fetch_add(&cuda->gpu.loader_busy, 1);
    return cuda;
}

static bool return_device(struct backend *backend, bool outcome) {
    atomic_fetch_sub(&cuda_of(backend)->gpu.loader_busy, 1);
    return outcome;
}

static bool matrix_create(struct backend *backend, const struct backend_matrix_spec *spec,
                          struct backend_matrix **matrix, struct error *error) {
    return return_device(backend, weights_create(&take_device(backend)->planner, spec, matrix, error));
}

static bool matrix_upload(struct backend *backend, struct backend_matrix *matrix, uint32_t first_row,
                          uint32_t rows, const void *weights, struct error *error) {
    return return_device(backend,
                         weights_upload(&take_device(backend)->gpu, matrix, first_row, rows, weights, error));
}

static bool matrix_plan(struct backend *backend, struct backend_matrix *matrix, struct error *error) {
    return return_device(backend,
                         planner_get(&take_device(backend)->planner, matrix->shape, &matrix->plan, error));
}

static void matrix_destroy(struct backend *backend, struct backend_matrix *matrix) {
    struct cuda_backend *cuda = take_device(backend);
    resident_forget(&cuda->pipeline.resident, matrix);
    weights_destroy(&cuda->planner, matrix);
    return_device(backend, true);
}

static bool host_register(struct backend *backend, struct backend_buffer *buffer, struct error *error) {
    take_device(backend);
    return return_device(backend, buffer_register(buffer, error));
}

static void host_unregister(struct backend *backend, struct backend_buffer *buffer) {
    take_device(backend);
    buffer_unregister(buffer);
    return_device(backend, true);
}

static bool device_alloc(struct backend *backend, size_t bytes, struct backend_buffer *buffer, int *fd,
                         struct error *error) {
    return return_device(backend, buffer_export(&take_device(backend)->gpu, bytes, buffer, fd, error));
}

static void device_free(struct backend *backend, struct backend_buffer *buffer) {
    buffer_withdraw(&take_device(backend)->gpu, buffer);
    return_device(backend, true);
}

static uint32_t pass_rows(struct backend *backend, const struct backend_matrix *matrix,
                          uint64_t waiting_rows) {
    return pipeline_pass_rows(&cuda_of(backend)->pipeline, matrix, waiting_rows);
}

static uint32_t slice_columns(struct backend *backend, const struct slice *slice) {
    return sizing_columns(&cuda_of(backend)->gpu, slice);
}

static void submit(struct backend *backend, const struct slice *slice) {
    pipeline_submit(&cuda_of(backend)->pipeline, slice);
}

static int poll_slices(struct backend *backend, uint64_t now_ns, struct error *error) {
    return pipeline_poll(&cuda_of(backend)->pipeline, now_ns, error);
}

static void rest(struct backend *backend) {
    resident_rest(&cuda_of(backend)->pipeline.resident);
}

static void warm_up(struct backend *backend) {
    resident_warm_up(&cuda_of(backend)->pipeline.resident);
}

static uint64_t memory_bytes(const struct backend *backend) {
    return atomic_load(&cuda_of(backend)->gpu.memory_bytes);
}

static void close_backend(struct backend *backend) {
    struct cuda_backend *cuda = take_device(backend);
    gpu_tables_close(&cuda->tables);
    pipeline_close(&cuda->pipeline);
    planner_close(&cuda->planner);
    kernels_unload(&cuda->kernels);
    gpu_close(&cuda->gpu);
    free(cuda);
}

static const struct backend_ops operations = {
    .matrix_create = matrix_create,
    .matrix_upload = matrix_upload,
    .matrix_plan = matrix_plan,
    .matrix_destroy = matrix_destroy,
    .host_register = host_register,
    .host_unregister = host_unregister,
    .device_alloc = device_alloc,
    .device_free = device_free,
    .pass_rows = pass_rows,
    .slice_columns = slice_columns,
    .submit = submit,
    .poll = poll_slices,
    .rest = rest,
    .warm_up = warm_up,
    .memory_bytes = memory_bytes,
    .close = close_backend,
};

__attribute__((visibility("default"))) backend_open_fn matmuld_backend_open;

bool matmuld_backend_open(const struct backend_config *config, struct backend **backend,
                          struct error *error) {
    struct cuda_backend *cuda = calloc(1, sizeof *cuda);
    if (cuda == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory for the CUDA backend");
    gpu_tables_open(&cuda->tables, &cuda->backend, &cuda->pipeline);
    cuda->backend.ops = &operations;
    cuda->planner = (struct planner){.gpu = &cuda->gpu, .kernels = &cuda->kernels};
    bool may_spin = config->resident && config->spin_us != 0;
    bool has_gpu = gpu_open(&cuda->gpu, config, &cuda->backend.info, error);
    if (has_gpu && kernels_load(&cuda->kernels, &cuda->gpu, &cuda->backend.info, error) &&
        pipeline_open(&cuda->pipeline, &cuda->gpu, may_spin ? &cuda->kernels.table[KERNEL_RESIDENT] : NULL,
                      error)) {
        *backend = &cuda->backend;
        return true;
    }
    if (error->status == STATUS_OVERLOADED)
        error->status = STATUS_UNAVAILABLE; /* another process has filled the GPU, and may end */
    if (has_gpu) {
        close_backend(&cuda->backend);
    } else {
        gpu_close(&cuda->gpu);
        free(cuda);
    }
    return false;
}

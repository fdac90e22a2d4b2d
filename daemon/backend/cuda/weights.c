#include "daemon/backend/cuda/weights.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A copy from ordinary memory holds the driver while it is staged, and the engine may be waiting to launch.
 */
enum { UPLOAD_STEP_BYTES = 512 << 10 };

static size_t b_bytes(const struct backend_matrix *matrix) {
    return round_up(matrix->n, COLUMN_ALIGNMENT) * matrix->shape.row_bytes;
}

static size_t vectors_bytes(const struct backend_matrix *matrix) {
    return sizeof(float) * matrix->n * matrix->vector_count;
}

static bool upload_rows(struct gpu *gpu, uint64_t to, size_t pitch_bytes, const char *from, size_t row_bytes,
                        size_t rows, struct error *error) {
    const char *doing = "copying weights to the GPU";
    size_t step_rows = MAX(1, UPLOAD_STEP_BYTES / pitch_bytes);
    for (size_t row = 0; row < rows; row += step_rows) {
        size_t count = MIN(step_rows, rows - row);
        void *place = gpu_pointer(to + row * pitch_bytes);
        cudaError_t result =
            pitch_bytes == row_bytes
                ? cudaMemcpyAsync(place, from + row * row_bytes, count * row_bytes, cudaMemcpyHostToDevice,
                                  gpu->loader_stream)
                : cudaMemcpy2DAsync(place, pitch_bytes, from + row * row_bytes, row_bytes, row_bytes, count,
                                    cudaMemcpyHostToDevice, gpu->loader_stream);
        if (!gpu_check(result, doing, error))
            return false;
    }
    return gpu_check(cudaStreamSynchronize(gpu->loader_stream), doing, error);
}

static bool attach_vectors(struct gpu *gpu, struct backend_matrix *matrix, const float *vectors,
                           struct error *error) {
    size_t column_bytes = sizeof(float) * matrix->vector_count;
    return matrix->vector_count == 0 ||
           (gpu_allocate(gpu, vectors_bytes(matrix), 0, &matrix->vectors, error) &&
            upload_rows(gpu, matrix->vectors, column_bytes, (const char *)vectors, column_bytes, matrix->n,
                        error));
}

static bool attach_kernels(struct planner *planner, struct backend_matrix *matrix,
                           const struct backend_matrix_spec *spec, struct error *error) {
    if (spec->epilogue == NULL) {
        memcpy(matrix->kernels.table, planner->kernels->table, sizeof matrix->kernels.table);
        return true;
    }
    matrix->cubin = malloc(spec->linked_kernels_bytes);
    if (matrix->cubin == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory for the epilogue's kernels");
    memcpy(matrix->cubin, spec->linked_kernels, spec->linked_kernels_bytes);
    return kernels_load_linked(&matrix->kernels, planner->kernels, planner->gpu, matrix->cubin, error);
}

bool weights_create(struct planner *planner, const struct backend_matrix_spec *spec,
                    struct backend_matrix **matrix, struct error *error) {
    static uint64_t last_id;
    struct backend_matrix *fresh = malloc(sizeof *fresh);
    if (fresh == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory for a matrix");
    *fresh = (struct backend_matrix){.id = ++last_id,
                                     .n = spec->n,
                                     .k = spec->k,
                                     .normalize = spec->normalize,
                                     .shape = plan_shape(planner->gpu, spec->n, spec->k, spec->dtype),
                                     .vector_count = spec->vector_count};
    if (!gpu_allocate(planner->gpu, b_bytes(fresh), 0, &fresh->b, error) ||
        !attach_vectors(planner->gpu, fresh, spec->vectors, error) ||
        !attach_kernels(planner, fresh, spec, error)) {
        weights_destroy(planner, fresh);
        return false;
    }
    *matrix = fresh;
    return true;
}

bool weights_upload(struct gpu *gpu, struct backend_matrix *matrix, uint32_t first_row, uint32_t rows,
                    const void *weights, struct error *error) {
    size_t pitch_bytes = matrix->shape.row_bytes;
    return upload_rows(gpu, matrix->b + first_row * pitch_bytes, pitch_bytes, weights,
                       dtype_bytes(matrix->shape.dtype) * matrix->k, rows, error);
}

void weights_destroy(struct planner *planner, struct backend_matrix *matrix) {
    planner_put(planner, matrix->plan);
    kernels_unload(&matrix->kernels);
    gpu_free(planner->gpu, matrix->vectors, vectors_bytes(matrix));
    gpu_free(planner->gpu, matrix->b, b_bytes(matrix));
    free(matrix->cubin);
    free(matrix);
}

/* A matrix on the GPU. The loader thread makes and frees it; once planned it does not change. */
#ifndef DAEMON_BACKEND_CUDA_WEIGHTS_H
#define DAEMON_BACKEND_CUDA_WEIGHTS_H

#include "daemon/backend/cuda/plan.h"

struct backend_matrix {
    uint64_t id; /* never reused, unlike its address */
    uint32_t n, k;
    bool normalize;
    struct padded_shape shape;
    uint64_t b, vectors;
    uint32_t vector_count;
    struct kernels kernels;
    void *cubin;
    struct plan *plan;
};

MUST_CHECK bool weights_create(struct planner *planner, const struct backend_matrix_spec *spec,
                               struct backend_matrix **matrix, struct error *error);
MUST_CHECK bool weights_upload(struct gpu *gpu, struct backend_matrix *matrix, uint32_t first_row,
                               uint32_t rows, const void *weights, struct error *error);
void weights_destroy(struct planner *planner, struct backend_matrix *matrix);

/* For these columns, with no rows yet. */
static inline struct finish_params weights_finish(const struct backend_matrix *matrix, uint32_t first_column,
                                                  uint32_t columns) {
    return (struct finish_params){.vectors = matrix->vectors,
                                  .vector_count = matrix->vector_count,
                                  .first_column = first_column,
                                  .columns = columns,
                                  .type = value_type_of(matrix->shape.dtype),
                                  .normalize = matrix->normalize};
}

static inline struct row_format weights_row_format(const struct backend_matrix *matrix) {
    return (struct row_format){.k = matrix->k,
                               .row_bytes = matrix->shape.row_bytes,
                               .type = value_type_of(matrix->shape.dtype),
                               .normalize = matrix->normalize};
}

#endif

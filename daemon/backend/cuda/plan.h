/* For one shape, the fastest method with the reference order's bits at each of a fixed set of heights.
 * The loader thread makes and frees plans, and matrices share them; any thread may read one. */
#ifndef DAEMON_BACKEND_CUDA_PLAN_H
#define DAEMON_BACKEND_CUDA_PLAN_H

#include "daemon/backend/cuda/tuner.h"

struct plan;

/* Starts with `gpu` and `kernels` set and the rest zeroed. */
struct planner {
    struct gpu *gpu;
    const struct kernels *kernels;
    cublasLtHandle_t cublas;
    struct plan *plans;
};

/* The shape that a matrix of this shape is planned by: all of it, unless it is tall. */
struct padded_shape plan_shape(const struct gpu *gpu, uint32_t n, uint32_t k, enum dtype dtype);

MUST_CHECK bool planner_get(struct planner *planner, struct padded_shape shape, struct plan **plan,
                            struct error *error);
/* For timing a batch that is taller than any pass: only the few steps from its height on, unhurried. */
MUST_CHECK bool planner_get_unsliced(struct planner *planner, struct padded_shape shape, uint32_t rows,
                                     struct plan **plan, struct error *error);
void planner_put(struct planner *planner, struct plan *plan);
void planner_close(struct planner *planner);

/* Our own kernels take any columns and any outputs; the fastest of all may
 * be cuBLASLt, and then takes only the whole shape, under the terms that method.h gives. */
const struct method *plan_own(const struct plan *plan, uint32_t rows);
const struct method *plan_fastest(const struct plan *plan, uint32_t rows);

#endif

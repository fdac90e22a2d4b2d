/* How the resident kernel is laid out on a device, and how its warps share a request. Pure functions; any
 * thread.
 */
#ifndef DAEMON_BACKEND_CUDA_RESIDENT_LAYOUT_H
#define DAEMON_BACKEND_CUDA_RESIDENT_LAYOUT_H

#include "kernels/cuda/resident_params.h"

struct resident_grid {
    uint32_t blocks, link_pairs;
    uint32_t a_slots, b_slots;
};

/* `shared_bytes` is what a block can have. No blocks if the kernel does not fit. */
struct resident_grid resident_grid_for(uint32_t sms, uint32_t shared_bytes);

uint32_t resident_shared_bytes(struct resident_grid grid);

/* Sets the request's `column_warps` and `row_warps` from its `n`, `k`, `type` and `rows`. False if it is too
 * large for the kernel, or so tall that launches would be faster. */
bool resident_arrange(struct resident_grid grid, struct resident_request *request);

#endif

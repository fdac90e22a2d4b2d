/* The engine's half of the CUDA backend: which way each slice runs, and when it is complete.
 * The functions after pipeline_close are those of backend.h. */
#ifndef DAEMON_BACKEND_CUDA_PIPELINE_H
#define DAEMON_BACKEND_CUDA_PIPELINE_H

#include "daemon/backend/cuda/launcher.h"
#include "daemon/backend/cuda/resident.h"

struct submitted_slice {
    struct launcher launcher;
    struct slice slice;
    bool is_resident;
    uint64_t check_ns; /* when to ask the driver why it is not complete; 0 until first polled */
};

struct pipeline {
    struct gpu *gpu;
    struct resident resident;
    struct device_pass passes[BACKEND_PASSES];
    struct submitted_slice submitted[BACKEND_IN_FLIGHT];
    uint32_t oldest, in_flight;
    uint64_t now_ns, crowded_ns;
    cudaError_t failure;
};

/* `pipeline` starts zeroed, and `resident` is NULL if no kernel may stay on the device. Close it even if this
 * fails. */
MUST_CHECK bool pipeline_open(struct pipeline *pipeline, struct gpu *gpu, const struct kernel *resident,
                              struct error *error);
void pipeline_close(struct pipeline *pipeline);

uint32_t pipeline_pass_rows(struct pipeline *pipeline, const struct backend_matrix *matrix,
                            uint64_t waiting_rows);
void pipeline_submit(struct pipeline *pipeline, const struct slice *slice);
int pipeline_poll(struct pipeline *pipeline, uint64_t now_ns, struct error *error);

/* Counts what has just been launched on `stream`, with this result, as one more slice in flight. */
void pipeline_follow(struct pipeline *pipeline, cudaStream_t stream, cudaError_t result);

#endif

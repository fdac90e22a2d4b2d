/* Runs a slice by launches on one stream: bring the rows in, multiply, select, send the results out, and
 * raise a flag in host memory. Opened and closed with the backend; otherwise for the engine thread. */
#ifndef DAEMON_BACKEND_CUDA_LANE_H
#define DAEMON_BACKEND_CUDA_LANE_H

#include "daemon/backend/cuda/pass.h"

struct lane {
    struct gpu *gpu;
    cudaStream_t stream;
    uint64_t memory;
    uint32_t *flag;
    uint32_t launched; /* the flag's value when the last slice is complete */
};

MUST_CHECK bool lane_open(struct lane *lane, struct gpu *gpu, struct error *error);
void lane_close(struct lane *lane);

/* `alone` says that no other slice is in flight, so that latency counts for more than the link's rate. */
MUST_CHECK cudaError_t lane_launch(struct lane *lane, struct pass *pass, const struct slice *slice,
                                   bool alone);

static inline bool lane_is_done(const struct lane *lane) {
    return __atomic_load_n(lane->flag, __ATOMIC_ACQUIRE) == lane->launched;
}

#endif

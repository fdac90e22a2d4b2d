/* Runs a slice by launches on one stream: bring the rows in, multiply, select, send the results out, and
 * raise a flag in host memory. Opened and closed with the backend; otherwise for the engine thread. */
#ifndef DAEMON_BACKEND_CUDA_RUNWAY_H
#define DAEMON_BACKEND_CUDA_RUNWAY_H

#include "daemon/backend/cuda/pass.h"

struct runway {
    struct gpu *gpu;
    cudaStream_t stream;
    uint64_t memory;
    uint32_t *flag;
    uint32_t launched; /* the flag's value when the last slice is complete */
};

MUST_CHECK bool runway_open(struct runway *runway, struct gpu *gpu, struct error *error);
void runway_close(struct runway *runway);

/* `alone` says that no other slice is in flight, so that latency counts for more than the link's rate. */
MUST_CHECK cudaError_t runway_launch(struct runway *runway, struct pass *pass, const struct slice *slice,
                                     bool alone);

static inline bool runway_is_done(const struct runway *runway) {
    return __atomic_load_n(runway->flag, __ATOMIC_ACQUIRE) == runway->launched;
}

#endif

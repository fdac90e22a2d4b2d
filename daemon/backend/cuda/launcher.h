/* Runs a slice by launches on one stream: bring the rows in, multiply, select, send the results out, and
 * raise a flag in host memory. Opened and closed with the backend; otherwise for the engine thread. */
#ifndef DAEMON_BACKEND_CUDA_LAUNCHER_H
#define DAEMON_BACKEND_CUDA_LAUNCHER_H

#include "daemon/backend/cuda/pass.h"

struct launcher {
    struct gpu *gpu;
    cudaStream_t stream;
    uint64_t memory;
    uint32_t *flag;
    uint32_t launched; /* the flag's value when the last slice is complete */
};

MUST_CHECK bool launcher_open(struct launcher *launcher, struct gpu *gpu, struct error *error);
void launcher_close(struct launcher *launcher);

/* `alone` says that no other slice is in flight, so that latency counts for more than the link's rate. */
MUST_CHECK cudaError_t launcher_run(struct launcher *launcher, struct device_pass *pass,
                                    const struct slice *slice, bool alone);

/* Makes the launcher busy until all that is now on `stream` has run. */
MUST_CHECK cudaError_t launcher_flag_after(struct launcher *launcher, cudaStream_t stream);

static inline bool launcher_is_done(const struct launcher *launcher) {
    return __atomic_load_n(launcher->flag, __ATOMIC_ACQUIRE) == launcher->launched;
}

#endif

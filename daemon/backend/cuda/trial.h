/* A test bed for one panel shape: random inputs, their product in the reference order, and a stopwatch.
 * Loader thread. Every launch is short and of low priority, so batches pass between them. */
#ifndef DAEMON_BACKEND_CUDA_TRIAL_H
#define DAEMON_BACKEND_CUDA_TRIAL_H

#include "daemon/backend/cuda/method.h"

struct panel {
    uint32_t columns, pitch; /* both padded */
    enum dtype dtype;
};

struct trial {
    struct gpu *gpu;
    const struct kernels *kernels;
    struct panel panel;
    uint32_t rows;
    uint64_t memory, a, b, reference, results, workspace, unlike;
    size_t memory_bytes;
    cudaEvent_t began, ended;
    /* Rest after each timed run, for twice as long as the card worked. Without that it soon reaches its power
     * limit, where its clock swings by 15% from one run to the next. */
    bool rests;
};

/* `rows`, a multiple of 8, is the most that a method will be given. Close the trial even if this fails. */
MUST_CHECK bool trial_open(struct trial *trial, struct gpu *gpu, const struct kernels *kernels,
                           struct panel panel, uint32_t rows, struct error *error);
void trial_close(struct trial *trial);

/* The product that gives `rows` narrow results from the trial's own inputs. */
struct product trial_product(const struct trial *trial, uint32_t rows);

/* Sets `same` if the method, on `rows` rows at a time, is shown to give the reference's bits. */
MUST_CHECK bool trial_check(struct trial *trial, const struct method *method, uint32_t rows, bool *same,
                            struct error *error);

/* The device time of one `work`, which launches on the given stream, as the lower median of `repeats` runs of
 * `calls` in a graph, where the host's launch cost does not count. */
typedef cudaError_t trial_work(void *context, int call, cudaStream_t stream);
MUST_CHECK bool trial_time(struct trial *trial, trial_work *work, void *context, int calls, int repeats,
                           float *time_us, struct error *error);

/* The calls in a run that is long enough for the clock to settle: a millisecond or so. */
int trial_long_run(const struct trial *trial, uint32_t rows);

#endif

/* A test bed for one shape of a 16-bit type: random inputs, their product in the reference order, and a
 * stopwatch. Loader thread. Every launch is short and of low priority, so batches pass between them. */
#ifndef DAEMON_BACKEND_CUDA_TUNER_H
#define DAEMON_BACKEND_CUDA_TUNER_H

#include "daemon/backend/cuda/method.h"
#include "daemon/backend/value_type.h"

struct padded_shape {
    uint32_t columns, row_bytes; /* both padded */
    enum dtype dtype;
};

static inline uint32_t shape_k(struct padded_shape shape) {
    return shape.row_bytes / (uint32_t)dtype_bytes(shape.dtype);
}

struct tuner {
    struct gpu *gpu;
    const struct kernels *kernels;
    struct padded_shape shape;
    uint32_t rows;
    uint64_t memory, a, b, reference, results, workspace, unlike;
    size_t memory_bytes;
    cudaEvent_t began, ended;
    cudaStream_t capture_stream; /* not the loader's, on which a table's thread may allocate meanwhile */
    /* Rest after each timed run, for twice as long as the card worked. Without that it soon reaches its power
     * limit, where its clock swings by 15% from one run to the next. */
    bool rests;
};

/* `rows`, a multiple of 8, is the most that a method will be given. Close the tuner even if this fails. */
MUST_CHECK bool tuner_open(struct tuner *tuner, struct gpu *gpu, const struct kernels *kernels,
                           struct padded_shape shape, uint32_t rows, struct error *error);
void tuner_close(struct tuner *tuner);

/* The product that gives `rows` narrow results from the tuner's own inputs. */
struct product tuner_product(const struct tuner *tuner, uint32_t rows);

/* Sets `same` if the method, on `rows` rows at a time, is shown to give the reference's bits. */
MUST_CHECK bool tuner_check(struct tuner *tuner, const struct method *method, uint32_t rows, bool *same,
                            struct error *error);

/* The device time of one `work`, which launches on the given stream, as the lower median of `repeats` runs of
 * `calls` in a graph, where the host's launch cost does not count. */
typedef cudaError_t tuner_work(void *context, int call, cudaStream_t stream);
MUST_CHECK bool tuner_time(struct tuner *tuner, tuner_work *work, void *context, int calls, int repeats,
                           float *time_us, struct error *error);

/* The calls in a run that is long enough for the clock to settle: a millisecond or so. */
int tuner_long_run(const struct tuner *tuner, uint32_t rows);

#endif

#include "daemon/backend/cuda/pipeline.h"

#include <sys/param.h>

/* What an H100 does in about 60 µs. A slower card takes longer over the same slices. */
enum { SLICE_WEIGHT_BYTES = 176 << 20 };
static const uint64_t slice_multiplies = 18000000000;
static uint32_t SLICE_LINK_BYTES, WHOLE_BYTES, TAIL_BYTES, LV;

enum {
    COMPANY_ROWS = 32,    /* fewer than this wait for the slice before them, and so gather company */
    CHECK_AFTER_US = 2000 /* a flag says that a slice is complete, but only the driver says that it failed */
};

bool pipeline_open(struct pipeline *pipeline, struct gpu *gpu, bool may_spin, struct error *error) {
    SLICE_LINK_BYTES = TUNE(SLICE_KB, 2048) << 10;
    WHOLE_BYTES = TUNE(WHOLE_KB, 1024) << 10;
    TAIL_BYTES = TUNE(TAIL_KB, 768) << 10;
    pipeline->gpu = gpu;
    LV = TUNE(LV, 33792) * 256;
    bool opened = gpu_check(cudaStreamCreateWithFlags(&pipeline->uploads, cudaStreamNonBlocking),
                            "creating a stream", error) &&
                  resident_open(&pipeline->resident, gpu, may_spin, error);
    for (size_t i = 0; i < BACKEND_PASSES && opened; i++)
        opened = pass_open(&pipeline->passes[i], gpu, error);
    for (size_t i = 0; i < BACKEND_IN_FLIGHT && opened; i++)
        opened = lane_open(&pipeline->flights[i].lane, gpu, pipeline->uploads, error);
    return opened;
}

void pipeline_close(struct pipeline *pipeline) {
    if (pipeline->uploads != NULL)
        (void)cudaStreamDestroy(pipeline->uploads);
    resident_close(&pipeline->resident);
    for (size_t i = 0; i < BACKEND_PASSES; i++)
        pass_close(&pipeline->passes[i]);
    for (size_t i = 0; i < BACKEND_IN_FLIGHT; i++)
        lane_close(&pipeline->flights[i].lane);
}

/* The most columns that a slice of these rows may have, before any rounding. */
static uint64_t columns_in_time(const struct backend_matrix *matrix, uint32_t rows, uint32_t dense_rows) {
    uint64_t pitch = matrix->panel.pitch;
    uint64_t columns = MIN(SLICE_WEIGHT_BYTES / (2 * pitch), slice_multiplies / (pitch * rows));
    if (dense_rows > 0)
        columns = MIN(columns, SLICE_LINK_BYTES / (2 * dense_rows));
    columns = MIN(columns, MIN(LV / rows, SELECT_COLUMNS_MAX));
    return columns - columns % COLUMN_ALIGNMENT;
}

uint32_t pipeline_slice_columns(const struct pipeline *pipeline, const struct slice *slice) {
    uint32_t left = slice->matrix->n - slice->first_column;
    uint32_t columns =
        (uint32_t)MAX(columns_in_time(slice->matrix, slice->rows, slice->dense_rows), COLUMN_ALIGNMENT);
    uint32_t wave = 128 * (uint32_t)pipeline->gpu->properties.multiProcessorCount;
    if (left <= columns)
        return left;
    return columns > wave ? columns - columns % wave : columns;
}

static uint32_t most_rows(const struct backend_matrix *matrix) {
    uint32_t most = MIN(SLICE_LINK_BYTES / (2 * matrix->panel.pitch), BACKEND_PASS_ROWS);
    while (most > PASS_SLICED_ROWS && columns_in_time(matrix, most, most) < matrix->n)
        most = MAX(most / 2, PASS_SLICED_ROWS);
    return most;
}

uint32_t pipeline_pass_rows(struct pipeline *pipeline, const struct backend_matrix *matrix,
                            uint64_t waiting_rows) {
    if (pipeline->in_flight > 0) {
        const struct flight *newest =
            &pipeline->flights[(pipeline->oldest + pipeline->in_flight - 1) % BACKEND_IN_FLIGHT];
        if (newest->is_resident || (waiting_rows < COMPANY_ROWS && newest->slice.matrix == matrix))
            return 0;
    }
    uint32_t resident_rows = resident_expect(&pipeline->resident, matrix, waiting_rows);
    if (resident_rows > 0 && pipeline->in_flight == 0)
        return resident_rows;

    /* Where reading B is the cost, a pass takes all that it can. Where the link is, the last passes shrink by
     * halves, because nothing overlaps the way back of the very last. */
    uint32_t most = most_rows(matrix);
    uint32_t rows = (uint32_t)MIN(waiting_rows, 2 * most);
    uint32_t whole_bytes = pipeline->in_flight == 0 ? WHOLE_BYTES : TAIL_BYTES;
    if (rows * 2 * matrix->panel.pitch > whole_bytes && columns_in_time(matrix, most, most) >= matrix->n)
        rows = MIN(rows, round_up(rows / 2, 32));
    return MIN(rows, most);
}

static void launch(struct pipeline *pipeline, struct flight *flight, bool alone) {
    pipeline->failure =
        lane_launch(&flight->lane, &pipeline->passes[flight->slice.pass], &flight->slice, alone);
}

void pipeline_submit(struct pipeline *pipeline, const struct slice *slice) {
    bool alone = pipeline->in_flight == 0;
    if (alone)
        pipeline->oldest = 0; /* a lone caller keeps to one stream, whose state stays in the caches */
    struct flight *flight =
        &pipeline->flights[(pipeline->oldest + pipeline->in_flight++) % BACKEND_IN_FLIGHT];
    if (pipeline->failure != cudaSuccess)
        return;
    gpu_enter(pipeline->gpu);
    flight->is_resident = resident_offer(&pipeline->resident, slice, alone);
    flight->slice = *slice;
    flight->check_ns = 0;
    if (!flight->is_resident)
        launch(pipeline, flight, alone);
}

static void check_overdue(struct pipeline *pipeline, struct flight *flight) {
    cudaError_t result =
        flight->is_resident ? resident_check(&pipeline->resident) : cudaStreamQuery(flight->lane.stream);
    if (result == cudaSuccess && flight->is_resident) {
        flight->is_resident = false;
        launch(pipeline, flight, false);
    } else if (result != cudaErrorNotReady) {
        pipeline->failure = result;
    }
}

static bool has_landed(struct pipeline *pipeline, struct flight *flight, uint64_t now_ns) {
    if (flight->is_resident ? resident_answered(&pipeline->resident) : lane_is_done(&flight->lane))
        return true;
    if (now_ns >= flight->check_ns) {
        if (flight->check_ns != 0)
            check_overdue(pipeline, flight);
        flight->check_ns = now_ns + CHECK_AFTER_US * 1000ULL;
    }
    return false;
}

int pipeline_poll(struct pipeline *pipeline, uint64_t now_ns, struct error *error) {
    int landed = 0;
    resident_tend(&pipeline->resident, now_ns);
    while (pipeline->in_flight > 0 && pipeline->failure == cudaSuccess) {
        struct flight *flight = &pipeline->flights[pipeline->oldest];
        if (!has_landed(pipeline, flight, now_ns))
            break;
        if (!flight->is_resident && slice_is_last(&flight->slice))
            pass_conclude(&pipeline->passes[flight->slice.pass], &flight->slice);
        pipeline->oldest = (pipeline->oldest + 1) % BACKEND_IN_FLIGHT;
        pipeline->in_flight--;
        landed++;
    }
    if (gpu_check(pipeline->failure, "running a batch", error))
        return landed;
    error->status = STATUS_DEVICE_FAILED;
    return -1;
}

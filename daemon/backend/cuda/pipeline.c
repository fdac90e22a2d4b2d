#include "daemon/backend/cuda/pipeline.h"

#include "daemon/backend/cuda/sizing.h"

enum {
    COMPANY_ROWS = 32,     /* fewer than this wait for the slice before them, and so gather company */
    SOLITUDE_MS = 200,     /* with no small or shared slice, after which a stream is taken to be alone */
    CHECK_AFTER_US = 2000, /* a flag says that a slice is complete, but only the driver says that it failed */
};

bool pipeline_open(struct pipeline *pipeline, struct gpu *gpu, const struct kernel *resident,
                   struct error *error) {
    pipeline->gpu = gpu;
    bool opened = resident_open(&pipeline->resident, gpu, resident, error);
    for (size_t i = 0; i < BACKEND_PASSES && opened; i++)
        opened = pass_open(&pipeline->passes[i], gpu, error);
    for (size_t i = 0; i < BACKEND_IN_FLIGHT && opened; i++)
        opened = launcher_open(&pipeline->submitted[i].launcher, gpu, error);
    return opened;
}

void pipeline_close(struct pipeline *pipeline) {
    resident_close(&pipeline->resident);
    for (size_t i = 0; i < BACKEND_PASSES; i++)
        pass_close(&pipeline->passes[i]);
    for (size_t i = 0; i < BACKEND_IN_FLIGHT; i++)
        launcher_close(&pipeline->submitted[i].launcher);
}

uint32_t pipeline_pass_rows(struct pipeline *pipeline, const struct backend_matrix *matrix,
                            uint64_t waiting_rows) {
    enum traffic traffic =
        pipeline->now_ns - pipeline->crowded_ns > SOLITUDE_MS * 1000000ULL ? TRAFFIC_SOLITARY : TRAFFIC_MIXED;
    if (pipeline->in_flight > 0) {
        const struct submitted_slice *newest =
            &pipeline->submitted[(pipeline->oldest + pipeline->in_flight - 1) % BACKEND_IN_FLIGHT];
        if (newest->is_resident || (waiting_rows < COMPANY_ROWS && newest->slice.matrix == matrix))
            return 0;
        if (newest->slice.segment_count >= COMPANY_ROWS)
            traffic = TRAFFIC_SWARM;
    }
    uint32_t resident_rows = resident_pass_rows(&pipeline->resident, matrix, waiting_rows);
    if (resident_rows > 0 && pipeline->in_flight == 0)
        return resident_rows;
    return sizing_rows(matrix, waiting_rows, traffic);
}

static void launch(struct pipeline *pipeline, struct submitted_slice *submitted, bool alone) {
    pipeline->failure = launcher_run(&submitted->launcher, &pipeline->passes[submitted->slice.pass],
                                     &submitted->slice, alone);
}

void pipeline_submit(struct pipeline *pipeline, const struct slice *slice) {
    bool alone = pipeline->in_flight == 0;
    if (alone)
        pipeline->oldest = 0; /* a lone caller keeps to one stream, whose state stays in the caches */
    struct submitted_slice *submitted =
        &pipeline->submitted[(pipeline->oldest + pipeline->in_flight++) % BACKEND_IN_FLIGHT];
    if (pipeline->failure != cudaSuccess)
        return;
    gpu_enter(pipeline->gpu);
    submitted->is_resident = resident_offer(&pipeline->resident, slice, alone);
    submitted->slice = *slice;
    submitted->check_ns = 0;
    if (!slice->probe && (slice->segment_count > 1 || slice->rows < COMPANY_ROWS))
        pipeline->crowded_ns = pipeline->now_ns;
    if (!submitted->is_resident)
        launch(pipeline, submitted, alone);
}

void pipeline_follow(struct pipeline *pipeline, cudaStream_t stream, cudaError_t result) {
    struct submitted_slice *submitted =
        &pipeline->submitted[(pipeline->oldest + pipeline->in_flight++) % BACKEND_IN_FLIGHT];
    submitted->slice = (struct slice){0};
    submitted->is_resident = false;
    submitted->check_ns = 0;
    if (pipeline->failure == cudaSuccess)
        pipeline->failure =
            result != cudaSuccess ? result : launcher_flag_after(&submitted->launcher, stream);
}

static void check_overdue(struct pipeline *pipeline, struct submitted_slice *submitted) {
    cudaError_t result = submitted->is_resident ? resident_check(&pipeline->resident)
                                                : cudaStreamQuery(submitted->launcher.stream);
    if (result == cudaSuccess && submitted->is_resident) {
        submitted->is_resident = false;
        launch(pipeline, submitted, false);
    } else if (result != cudaErrorNotReady) {
        pipeline->failure = result;
    }
}

static bool is_complete(struct pipeline *pipeline, struct submitted_slice *submitted, uint64_t now_ns) {
    if (submitted->is_resident ? resident_answered(&pipeline->resident)
                               : launcher_is_done(&submitted->launcher))
        return true;
    if (now_ns >= submitted->check_ns) {
        if (submitted->check_ns != 0)
            check_overdue(pipeline, submitted);
        submitted->check_ns = now_ns + CHECK_AFTER_US * 1000ULL;
    }
    return false;
}

int pipeline_poll(struct pipeline *pipeline, uint64_t now_ns, struct error *error) {
    int completed = 0;
    pipeline->now_ns = now_ns;
    resident_tend(&pipeline->resident, now_ns);
    while (pipeline->in_flight > 0 && pipeline->failure == cudaSuccess) {
        struct submitted_slice *submitted = &pipeline->submitted[pipeline->oldest];
        if (!is_complete(pipeline, submitted, now_ns))
            break;
        pipeline->oldest = (pipeline->oldest + 1) % BACKEND_IN_FLIGHT;
        pipeline->in_flight--;
        completed++;
    }
    if (gpu_check(pipeline->failure, "running a batch", error))
        return completed;
    error->status = STATUS_DEVICE_FAILED;
    return -1;
}

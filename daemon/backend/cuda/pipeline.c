#include "daemon/backend/cuda/pipeline.h"

#include "daemon/backend/cuda/sizing.h"

enum {
    COMPANY_ROWS = 32,     /* fewer than this wait for the slice before them, and so gather company */
    SOLITUDE_MS = 200,     /* with no small or shared slice, after which a stream is taken to be alone */
    CHECK_AFTER_US = 2000, /* a flag says that a slice is complete, but only the driver says that it failed */
};

bool pipeline_open(struct pipeline *pipeline, struct gpu *gpu, bool may_spin, struct error *error) {
    pipeline->gpu = gpu;
    bool opened = resident_open(&pipeline->resident, gpu, may_spin, error);
    for (size_t i = 0; i < BACKEND_PASSES && opened; i++)
        opened = pass_open(&pipeline->passes[i], gpu, error);
    for (size_t i = 0; i < BACKEND_IN_FLIGHT && opened; i++)
        opened = runway_open(&pipeline->flights[i].runway, gpu, error);
    return opened;
}

void pipeline_close(struct pipeline *pipeline) {
    resident_close(&pipeline->resident);
    for (size_t i = 0; i < BACKEND_PASSES; i++)
        pass_close(&pipeline->passes[i]);
    for (size_t i = 0; i < BACKEND_IN_FLIGHT; i++)
        runway_close(&pipeline->flights[i].runway);
}

uint32_t pipeline_pass_rows(struct pipeline *pipeline, const struct backend_matrix *matrix,
                            uint64_t waiting_rows) {
    enum traffic traffic =
        pipeline->now_ns - pipeline->crowded_ns > SOLITUDE_MS * 1000000ULL ? TRAFFIC_SOLITARY : TRAFFIC_MIXED;
    if (pipeline->in_flight > 0) {
        const struct flight *newest =
            &pipeline->flights[(pipeline->oldest + pipeline->in_flight - 1) % BACKEND_IN_FLIGHT];
        if (newest->is_resident || (waiting_rows < COMPANY_ROWS && newest->slice.matrix == matrix))
            return 0;
        if (newest->slice.segment_count >= COMPANY_ROWS)
            traffic = TRAFFIC_SWARM;
    }
    uint32_t resident_rows = resident_expect(&pipeline->resident, matrix, waiting_rows);
    if (resident_rows > 0 && pipeline->in_flight == 0)
        return resident_rows;
    return sizing_rows(matrix, waiting_rows, traffic);
}

static void launch(struct pipeline *pipeline, struct flight *flight, bool alone) {
    pipeline->failure =
        runway_launch(&flight->runway, &pipeline->passes[flight->slice.pass], &flight->slice, alone);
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
    if (!slice->probe && (slice->segment_count > 1 || slice->rows < COMPANY_ROWS))
        pipeline->crowded_ns = pipeline->now_ns;
    if (!flight->is_resident)
        launch(pipeline, flight, alone);
}

static void check_overdue(struct pipeline *pipeline, struct flight *flight) {
    cudaError_t result =
        flight->is_resident ? resident_check(&pipeline->resident) : cudaStreamQuery(flight->runway.stream);
    if (result == cudaSuccess && flight->is_resident) {
        flight->is_resident = false;
        launch(pipeline, flight, false);
    } else if (result != cudaErrorNotReady) {
        pipeline->failure = result;
    }
}

static bool has_landed(struct pipeline *pipeline, struct flight *flight, uint64_t now_ns) {
    if (flight->is_resident ? resident_answered(&pipeline->resident) : runway_is_done(&flight->runway))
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
    pipeline->now_ns = now_ns;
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

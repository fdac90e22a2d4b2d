/* A batcher over a device that computes nothing, and checks each slice against the rules of backend.h.
 * A job's rows are one byte each, so an offset is a row number, and a segment's buffer names its job. */
#ifndef TESTS_UNIT_BATCHER_RIG_H
#define TESTS_UNIT_BATCHER_RIG_H

#include "daemon/core/batcher.h"
#include "tests/unit/core_support.h"

enum { RIG_MATRICES = 8, RIG_FLOWS = 8, RIG_JOBS = 2048, RIG_CHUNKS = 64, SLICE_COLUMNS = 100 };

struct backend_matrix {
    struct matrix matrix;
    uint32_t open_passes;
};

struct job {
    struct request request;
    struct backend_buffer buffer;
    struct buffer_ref a_chunks[RIG_CHUNKS], c_chunks[RIG_CHUNKS];
    uint64_t begun_rows, finished_rows;
    uint32_t answers;
};

static struct rig {
    struct backend backend;
    struct batcher *batcher;
    struct stats *stats;
    uint64_t now_ns;
    uint32_t pass_rows; /* what the device asks for */
    bool patient;       /* it would rather wait while anything is in flight */
    bool failed;
    struct backend_matrix matrices[RIG_MATRICES];
    struct model models[RIG_MATRICES];
    struct flow flows[RIG_FLOWS];
    struct job *last_begun[RIG_FLOWS][RIG_MATRICES];
    uint32_t next_column[BACKEND_PASSES]; /* 0 for a free slot */
    struct slice flights[BACKEND_IN_FLIGHT];
    uint32_t in_flight, job_count;
    struct job jobs[RIG_JOBS];
} rig;

static inline uint32_t rig_pass_rows(struct backend *backend, const struct backend_matrix *matrix,
                                     uint64_t waiting_rows) {
    (void)backend;
    assert_true(waiting_rows > 0 && matrix->open_passes == 0);
    return rig.patient && rig.in_flight > 0 ? 0 : rig.pass_rows;
}

static inline uint32_t rig_slice_columns(struct backend *backend, const struct slice *slice) {
    (void)backend;
    assert_true(slice->rows > 0 && slice->segment_count > 0);
    return SLICE_COLUMNS;
}

/* Every matrix starts with one slice's worth of columns. */
static inline void rig_open(uint64_t max_delay_us, uint32_t max_rows) {
    static const struct backend_ops ops = {.pass_rows = rig_pass_rows, .slice_columns = rig_slice_columns};
    memset(&rig, 0, offsetof(struct rig, jobs));
    rig.backend.ops = &ops;
    rig.batcher = batcher_create(&rig.backend, max_delay_us, max_rows);
    rig.stats = stats_create();
    rig.now_ns = 1;
    rig.pass_rows = 256;
    for (size_t i = 0; i < RIG_MATRICES; i++) {
        struct matrix *matrix = &rig.matrices[i].matrix;
        *matrix = test_matrix("m", SLICE_COLUMNS, 1, DTYPE_F16);
        matrix->storage = &rig.matrices[i];
        matrix->model = &rig.models[i];
        matrix->model->stats = stats_entry(rig.stats, matrix->name);
    }
}

static inline struct stats_report rig_report(void) {
    struct stats_report report;
    stats_read_total(rig.stats, &report);
    return report;
}

static inline void rig_done(struct request *request) {
    struct job *job = CONTAINER_OF(request, struct job, request);
    job->answers++;
    if (!rig.failed)
        assert_int_equal(job->finished_rows, job->begun_rows);
    if (request->status == STATUS_OK)
        assert_int_equal(job->finished_rows, request->rows);
    if (request->status == STATUS_TIMEOUT) {
        assert_int_equal(job->begun_rows, 0);
        assert_true(request->timeout_us > 0 &&
                    rig.now_ns >= request->accepted_ns + request->timeout_us * 1000);
    }
}

static inline struct job *rig_job(uint32_t flow, uint32_t matrix, uint64_t rows) {
    struct job *job = &rig.jobs[rig.job_count++];
    job->begun_rows = job->finished_rows = job->answers = 0;
    struct request *request = &job->request;
    memset(request, 0xa5, sizeof *request); /* transports do not clear the engine's fields */
    request->matrix = &rig.matrices[matrix].matrix;
    request->options = (struct product_options){.a_dtype = DTYPE_F32, .out_dtype = DTYPE_F32};
    request->rows = rows;
    request->a_row_bytes = request->c_row_bytes = request->indices_row_bytes = 1;
    request->timeout_us = 0;
    request->a = request->c = request->indices = (struct row_store){.start = {&job->buffer, 0}};
    request->flow = &rig.flows[flow];
    request->accepted_ns = rig.now_ns;
    request->done = rig_done;
    request->internal = false;
    return job;
}

static inline struct job *rig_add(struct job *job) {
    batcher_add(rig.batcher, &job->request, rig.now_ns);
    return job;
}

static inline struct job *rig_owner(const struct segment *segment) {
    return CONTAINER_OF(segment->a.buffer, struct job, buffer);
}

static inline void rig_check_place(const struct row_store *store, struct buffer_ref place, uint64_t row,
                                   uint32_t rows) {
    assert_int_equal(place.offset, row);
    if (store->chunks != NULL)
        assert_int_equal(row / store->rows_per_chunk, (row + rows - 1) / store->rows_per_chunk);
}

static inline void rig_begin_segment(const struct slice *slice, const struct segment *segment) {
    struct job *job = rig_owner(segment);
    const struct request *request = &job->request;
    assert_true(segment->rows > 0 && job->answers == 0 && !request->flow->cancelled);
    assert_ptr_equal(request->matrix->storage, slice->matrix);
    rig_check_place(&request->a, segment->a, job->begun_rows, segment->rows);
    rig_check_place(&request->c, segment->c, job->begun_rows, segment->rows);
    if (request->options.top_k != 0)
        rig_check_place(&request->indices, segment->indices, job->begun_rows, segment->rows);
    if (job->begun_rows == 0 && request->timeout_us != 0)
        assert_true(rig.now_ns < request->accepted_ns + request->timeout_us * 1000);
    job->begun_rows += segment->rows;

    struct job **last = &rig.last_begun[request->flow - rig.flows][slice->matrix - rig.matrices];
    assert_true(*last == NULL || *last <= job);
    *last = job;
}

static inline void rig_begin_pass(const struct slice *slice) {
    uint32_t rows = 0;
    uint32_t dense_rows = 0;
    for (const struct segment *segment = slice->segments; segment < slice->segments + slice->segment_count;
         segment++) {
        rig_begin_segment(slice, segment);
        rows += segment->rows;
        dense_rows += product_is_dense(&segment->options) ? segment->rows : 0;
    }
    assert_true(rows == slice->rows && dense_rows == slice->dense_rows && rows <= rig.pass_rows);
    assert_int_equal(slice->matrix->open_passes++, 0);
}

/* Submits the next slice, if there is one. */
static inline const struct slice *rig_next(void) {
    const struct slice *slice = batcher_next(rig.batcher, rig.now_ns);
    if (slice == NULL)
        return NULL;
    assert_true(rig.in_flight < BACKEND_IN_FLIGHT && slice->pass < BACKEND_PASSES && slice->columns > 0);
    assert_int_equal(slice->first_column, rig.next_column[slice->pass]);
    if (slice->first_column == 0)
        rig_begin_pass(slice);
    rig.next_column[slice->pass] += slice->columns;
    assert_true(rig.next_column[slice->pass] <= slice->matrix->matrix.n);
    slice->matrix->open_passes -= rig.next_column[slice->pass] == slice->matrix->matrix.n;
    rig.flights[rig.in_flight++] = *slice;
    return slice;
}

static inline void rig_complete(void) {
    struct slice slice = rig.flights[0];
    memmove(rig.flights, rig.flights + 1, --rig.in_flight * sizeof slice);
    if (slice.first_column + slice.columns == slice.matrix->matrix.n) {
        rig.next_column[slice.pass] = 0;
        for (struct segment *segment = slice.segments; segment < slice.segments + slice.segment_count;
             segment++) {
            struct job *job = rig_owner(segment);
            assert_int_equal(segment->a.offset, job->finished_rows);
            job->finished_rows += segment->rows;
        }
    }
    batcher_complete(rig.batcher, rig.now_ns);
}

static inline void rig_fill(void) {
    while (rig_next() != NULL)
        continue;
    assert_int_equal(batcher_in_flight(rig.batcher), rig.in_flight);
}

static inline void rig_fail(void) {
    rig.failed = true;
    rig.in_flight = 0;
    batcher_fail(rig.batcher, rig.now_ns);
}

/* Runs everything to its end, sleeping as the engine would, and checks that all was answered exactly once. */
static inline void rig_close(void) {
    for (rig_fill(); rig.in_flight > 0 || batcher_due_ns(rig.batcher) != UINT64_MAX; rig_fill()) {
        if (rig.in_flight > 0) {
            rig_complete();
            continue;
        }
        uint64_t due_ns = batcher_due_ns(rig.batcher);
        rig.now_ns = due_ns > rig.now_ns ? due_ns : rig.now_ns + 1;
        batcher_prune(rig.batcher, rig.now_ns);
    }
    uint64_t rows = 0;
    for (uint32_t i = 0; i < rig.job_count; i++) {
        assert_int_equal(rig.jobs[i].answers, 1);
        rows += rig.jobs[i].request.status == STATUS_OK ? rig.jobs[i].request.rows : 0;
    }
    for (uint32_t i = 0; i < RIG_FLOWS; i++)
        assert_null(rig.flows[i].subqueues.first);
    assert_int_equal(rig_report().requests, rig.job_count);
    assert_int_equal(rig_report().rows, rows);
    assert_int_equal(rig_report().queued_rows, 0);
    batcher_destroy(rig.batcher);
    stats_destroy(rig.stats);
}

#endif

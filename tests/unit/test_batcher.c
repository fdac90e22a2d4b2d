/* The batcher's policy by example, and its promises under random traffic. */
#include "tests/unit/batcher_rig.h"

static void what_arrives_meanwhile_becomes_one_batch(void **state) {
    (void)state;
    rig_open(0, 0);
    rig.patient = true;
    rig_add(rig_job(0, 0, 1));
    assert_int_equal(rig_next()->rows, 1);
    for (uint32_t flow = 0; flow < 4; flow++) {
        struct job *job = rig_job(flow, 0, 2);
        job->request.options.top_k = flow;
        rig_add(job);
    }
    assert_null(rig_next());
    assert_int_equal(rig_report().queued_rows, 8);
    rig_complete();
    const struct slice *slice = rig_next();
    assert_int_equal(slice->rows, 8);
    assert_int_equal(slice->dense_rows, 2);
    rig_close();
}

static void a_flow_that_alternates_matrices_still_batches(void **state) {
    (void)state;
    rig_open(0, 0);
    for (uint32_t i = 0; i < 60; i++)
        rig_add(rig_job(0, i % 3, 1));
    for (int i = 0; i < 3; i++)
        assert_int_equal(rig_next()->rows, 20);
    rig_close();
}

static void versions_share_a_queue_but_never_a_pass(void **state) {
    (void)state;
    rig_open(0, 0);
    rig.matrices[1].matrix.model = rig.matrices[0].matrix.model;
    struct job *old = rig_add(rig_job(0, 0, 100));
    for (uint32_t i = 0; i < 2; i++) {
        rig_add(rig_job(1, 1, 1));
        assert_int_equal(rig_next()->segment_count, 1);
        rig_complete();
    }
    assert_int_equal(old->answers, 1); /* single rows for the new version did not starve it */
    rig_close();
}

static void a_batch_is_held_until_its_delay_its_size_or_a_drain(void **state) {
    (void)state;
    rig_open(500, 4);
    rig_add(rig_job(0, 0, 1));
    assert_int_equal(batcher_due_ns(rig.batcher), rig.now_ns + 500000);
    rig.now_ns += 499999;
    rig_add(rig_job(1, 0, 1));
    assert_null(rig_next());
    rig.now_ns++;
    assert_int_equal(rig_next()->rows, 2);

    rig_add(rig_job(0, 0, 3));
    assert_null(rig_next());
    rig_add(rig_job(1, 0, 1));
    assert_int_equal(rig_next()->rows, 4);

    rig_add(rig_job(0, 0, 1));
    assert_null(rig_next());
    batcher_hurry(rig.batcher);
    assert_non_null(rig_next());
    rig_close();
}

static void one_row_joins_the_next_pass_whatever_is_streaming(void **state) {
    (void)state;
    rig_open(0, 0);
    for (uint32_t flow = 0; flow < 6; flow++)
        rig_add(rig_job(flow, 0, 16000));
    for (int i = 0; i < 1000; i++)
        rig_add(rig_job(6, 0, 1));
    rig_fill();
    assert_int_equal(rig.in_flight, BACKEND_IN_FLIGHT);
    struct job *row = rig_add(rig_job(7, 0, 1));
    rig_complete();
    assert_int_equal(rig_next()->rows, 256);
    assert_int_equal(row->begun_rows, 1);
    rig_close();
}

static void streams_take_turns_and_single_rows_cannot_starve_them(void **state) {
    (void)state;
    rig_open(0, 1);
    struct job *streams[] = {rig_add(rig_job(0, 0, 100)), rig_add(rig_job(1, 0, 100))};
    for (uint32_t i = 0; i < 20; i++) {
        rig_add(rig_job(2 + i % 6, 0, 1));
        assert_int_equal(rig_next()->rows, 1);
        rig_complete();
    }
    assert_int_equal(streams[0]->finished_rows, 5);
    assert_int_equal(streams[1]->finished_rows, 5);
    rig_close();
}

static void one_row_goes_next_beside_a_pass_over_a_tall_matrix(void **state) {
    (void)state;
    rig_open(0, 0);
    rig.matrices[0].matrix.n = 1000 * SLICE_COLUMNS;
    rig_add(rig_job(0, 0, 1));
    rig_fill();
    assert_int_equal(rig.in_flight, BACKEND_IN_FLIGHT);
    struct job *row = rig_add(rig_job(1, 1, 1));
    rig_complete();
    rig_next();
    assert_int_equal(row->begun_rows, 1);
    rig_close();
}

static void tall_passes_leave_slots_for_short_ones(void **state) {
    (void)state;
    rig_open(0, 0);
    for (uint32_t i = 0; i < RIG_MATRICES - 1; i++) {
        rig.matrices[i].matrix.n = 1000 * SLICE_COLUMNS;
        rig_add(rig_job(i, i, 1));
    }
    struct job *row = NULL;
    for (int turn = 0; turn < 50 + BACKEND_PASSES; turn++) {
        if (turn == 50)
            row = rig_add(rig_job(0, RIG_MATRICES - 1, 1));
        rig_fill();
        rig_complete();
    }
    assert_int_equal(row->answers, 1);
    rig_close();
}

static void held_requests_time_out_and_are_cancelled_without_running(void **state) {
    (void)state;
    rig_open(60000000, 0);
    struct job *kept = rig_add(rig_job(0, 0, 1));
    struct job *late = rig_job(0, 0, 1);
    late->request.timeout_us = 100;
    rig_add(late);
    struct job *cancelled = rig_add(rig_job(1, 0, 1));
    struct job *patient = rig_job(0, 0, 1);
    patient->request.timeout_us = UINT64_MAX / 1000;
    rig_add(patient);

    rig.now_ns += 100000;
    assert_int_equal(batcher_due_ns(rig.batcher), rig.now_ns);
    batcher_prune(rig.batcher, rig.now_ns);
    assert_true(late->answers == 1 && late->request.status == STATUS_TIMEOUT);
    rig.flows[1].cancelled = true;
    rig.now_ns = batcher_due_ns(rig.batcher);
    batcher_prune(rig.batcher, rig.now_ns);
    assert_true(cancelled->answers == 1 && cancelled->request.status == STATUS_UNAVAILABLE);
    assert_int_equal(kept->answers + patient->answers, 0);
    patient->request.timeout_us = 0;
    rig_close();
    assert_int_equal(kept->request.status, STATUS_OK);
}

static void cut_into_chunks(struct job *job, struct row_store *store, struct buffer_ref *chunks,
                            uint64_t *seed) {
    store->chunks = chunks;
    store->rows_per_chunk = job->request.rows / RIG_CHUNKS + 1 + random_below(seed, 40);
    for (size_t i = 0; i < RIG_CHUNKS; i++)
        chunks[i] = (struct buffer_ref){&job->buffer, i * store->rows_per_chunk};
}

static void add_random_job(uint64_t *seed, uint32_t matrices) {
    static const uint32_t most_rows[] = {2, 2, 3, 20, 20, 600};
    uint32_t rows = random_below(seed, most_rows[random_below(seed, COUNT_OF(most_rows))]);
    uint32_t flow = random_below(seed, RIG_FLOWS);
    struct job *job = rig_job(flow, random_below(seed, matrices), rows);
    if (random_below(seed, 4) == 0)
        job->request.timeout_us = random_below(seed, 300);
    if (random_below(seed, 4) == 0)
        cut_into_chunks(job, &job->request.a, job->a_chunks, seed);
    if (random_below(seed, 4) == 0)
        cut_into_chunks(job, &job->request.c, job->c_chunks, seed);
    job->request.options.top_k = random_below(seed, 2);
    rig_add(job);
}

static void check_cause(const struct job *job) {
    switch (job->request.status) {
    case STATUS_OK: break;
    case STATUS_UNAVAILABLE: assert_true(job->request.flow->cancelled); break;
    case STATUS_DEVICE_FAILED: assert_true(rig.failed); break;
    default: assert_int_equal(job->request.status, STATUS_TIMEOUT);
    }
}

static void run_random_traffic(uint64_t seed) {
    uint32_t max_delay_us = random_below(&seed, 3) == 0 ? 200 : 0;
    rig_open(max_delay_us, random_below(&seed, 2) * random_below(&seed, 64));
    uint32_t matrices = 1 + random_below(&seed, RIG_MATRICES);
    for (uint32_t i = 0; i < matrices; i++)
        rig.matrices[i].matrix.n = 1 + random_below(&seed, (i % 2 * 5 + 1) * SLICE_COLUMNS);
    uint32_t arrivals = 100 + random_below(&seed, 400); /* in a thousand steps */
    for (int step = 0; step < 400; step++) {
        uint32_t choice = random_below(&seed, 1000);
        rig.now_ns += random_below(&seed, 10000);
        rig.pass_rows = 1 + random_below(&seed, BACKEND_PASS_ROWS);
        rig.patient = random_below(&seed, 4) == 0;
        if (choice < arrivals)
            add_random_job(&seed, matrices);
        else if (choice < 700)
            rig_next();
        else if (choice < 900 && rig.in_flight > 0)
            rig_complete();
        else if (choice < 995)
            batcher_prune(rig.batcher, rig.now_ns);
        else if (choice < 999)
            rig.flows[random_below(&seed, RIG_FLOWS)].cancelled = true;
        else
            rig_fail();
    }
    rig_close();
    for (uint32_t i = 0; i < rig.job_count; i++)
        check_cause(&rig.jobs[i]);
}

static void every_row_is_answered_once_and_in_order_for_any_arrivals(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++)
        run_random_traffic(seed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_arrives_meanwhile_becomes_one_batch),
        cmocka_unit_test(a_flow_that_alternates_matrices_still_batches),
        cmocka_unit_test(versions_share_a_queue_but_never_a_pass),
        cmocka_unit_test(a_batch_is_held_until_its_delay_its_size_or_a_drain),
        cmocka_unit_test(one_row_joins_the_next_pass_whatever_is_streaming),
        cmocka_unit_test(streams_take_turns_and_single_rows_cannot_starve_them),
        cmocka_unit_test(one_row_goes_next_beside_a_pass_over_a_tall_matrix),
        cmocka_unit_test(tall_passes_leave_slots_for_short_ones),
        cmocka_unit_test(held_requests_time_out_and_are_cancelled_without_running),
        cmocka_unit_test(every_row_is_answered_once_and_in_order_for_any_arrivals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

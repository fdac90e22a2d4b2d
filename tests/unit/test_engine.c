/* The engine thread, on a CPU backend into which faults can be put. */
#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/backend/cpu/cpu.h"
#include "daemon/core/engine.h"
#include "proto/clock.h"
#include "tests/unit/core_support.h"

enum { PATIENCE_S = 30, FOREVER_US = 3600U * 1000 * 1000 / 2 };
enum fault { FAULT_NONE, FAULT_ERROR, FAULT_HANG, FAULT_WRONG, FAULT_STALE };

/* The matrix is 1 × 1 and holds 2. */
struct doubling {
    struct request request;
    struct backend_buffer buffer;
    float values[2];
    atomic_bool done;
};

static struct fixture {
    struct backend *backend;
    struct backend_ops real, faulty;
    struct matrix matrix;
    struct engine_config config;
    struct engine *engine;
    struct flow flow;
    struct engine_source source;
    _Atomic(struct doubling *) offered; /* to the source */
    _Atomic enum fault fault;
    atomic_uint probes, rests, warm_ups, failures, swallowed;
    struct error failure;
} f;
static struct error error;

#define WAIT_UNTIL(condition)                                                                                \
    for (uint64_t end_ns = clock_now_ns() + PATIENCE_S * 1000000000ULL; !(condition); usleep(20))            \
    assert_true(clock_now_ns() < end_ns)

static void faulty_submit(struct backend *backend, const struct slice *slice) {
    enum fault fault = f.fault;
    f.probes += slice->probe;
    if (fault == FAULT_WRONG)
        ((uint16_t *)slice->segments[0].a.buffer->host)[0] = 0x5000;
    if (fault == FAULT_STALE)
        f.swallowed++;
    else
        f.real.submit(backend, slice);
}

static int faulty_poll(struct backend *backend, uint64_t now_ns, struct error *failure) {
    enum fault fault = f.fault;
    if (fault == FAULT_ERROR) {
        error_set(failure, STATUS_DEVICE_FAILED, "an illegal access");
        return -1;
    }
    return fault == FAULT_HANG
               ? 0
               : f.real.poll(backend, now_ns, failure) + (int)atomic_exchange(&f.swallowed, 0);
}

static void counted_rest(struct backend *backend) {
    f.rests++;
    f.real.rest(backend);
}

static void counted_warm_up(struct backend *backend) {
    (void)backend;
    f.warm_ups++;
}

static void on_failed(void *context, const struct error *failure) {
    (void)context;
    f.failure = *failure;
    f.failures++;
}

/* A failed engine leaves its matrix to the end of the process, so the fixture keeps track of it. */
static struct backend_matrix *probe_matrix;

static bool tracked_create(struct backend *backend, const struct backend_matrix_spec *spec,
                           struct backend_matrix **matrix, struct error *failure) {
    bool created = f.real.matrix_create(backend, spec, matrix, failure);
    probe_matrix = *matrix;
    return created;
}

static void tracked_destroy(struct backend *backend, struct backend_matrix *matrix) {
    probe_matrix = NULL;
    f.real.matrix_destroy(backend, matrix);
}

static int set_up(void **state) {
    (void)state;
    f = (struct fixture){.matrix = test_matrix("two", 1, 1, DTYPE_F16)};
    assert_true(cpu_backend_open(&(struct backend_config){.cpu_threads = 1}, &f.backend, &error));
    f.faulty = f.real = *f.backend->ops;
    f.faulty.submit = faulty_submit;
    f.faulty.poll = faulty_poll;
    f.faulty.rest = counted_rest;
    f.faulty.matrix_create = tracked_create;
    f.faulty.matrix_destroy = tracked_destroy;
    f.backend->ops = &f.faulty;
    struct backend_matrix_spec spec = {.n = 1, .k = 1, .dtype = DTYPE_F16};
    assert_true(f.real.matrix_create(f.backend, &spec, &f.matrix.storage, &error));
    assert_true(f.real.matrix_upload(f.backend, f.matrix.storage, 0, 1, &(uint16_t){0x4000}, &error));
    f.config = (struct engine_config){
        .backend = f.backend, .registry = registry_create(), .cpu = -1, .failed = on_failed};
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    if (f.engine != NULL)
        engine_stop(f.engine);
    if (probe_matrix != NULL)
        tracked_destroy(f.backend, probe_matrix);
    f.real.matrix_destroy(f.backend, f.matrix.storage);
    registry_destroy(f.config.registry);
    f.real.close(f.backend);
    return 0;
}

static void start(void) {
    assert_true(registry_publish(f.config.registry, (struct matrix *[]){&f.matrix}, 1, NULL, &error));
    assert_true(engine_start(&f.config, &f.engine, &error));
}

static void on_done(struct request *request) {
    CONTAINER_OF(request, struct doubling, request)->done = true;
}

static struct request *prepare(struct doubling *doubling, float value) {
    *doubling = (struct doubling){.buffer = {.host = doubling->values}, .values = {value}};
    doubling->request = (struct request){.matrix = &f.matrix,
                                         .options = {.a_dtype = DTYPE_F32, .out_dtype = DTYPE_F32},
                                         .rows = 1,
                                         .a = {.start = {&doubling->buffer, 0}},
                                         .c = {.start = {&doubling->buffer, sizeof value}},
                                         .flow = &f.flow,
                                         .done = on_done};
    return &doubling->request;
}

static void expect(struct doubling *doubling, enum status status) {
    WAIT_UNTIL(doubling->done);
    assert_int_equal(doubling->request.status, status);
    if (status == STATUS_OK)
        assert_true(doubling->values[1] == 2 * doubling->values[0]);
}

static struct stats_report totals(void) {
    struct stats_report report;
    stats_read_total(registry_stats(f.config.registry), &report);
    return report;
}

static bool source_poll(struct engine_source *source, struct registry_view *view, uint64_t now_ns) {
    (void)source, (void)now_ns;
    struct doubling *doubling = atomic_exchange(&f.offered, NULL);
    if (doubling != NULL) {
        doubling->request.matrix = registry_view_catalog(view)->fallback;
        engine_accept(f.engine, &doubling->request);
    }
    return doubling != NULL;
}

static bool source_sleep(struct engine_source *source) {
    (void)source;
    return f.offered == NULL;
}

static void source_woke(struct engine_source *source) {
    eventfd_t count;
    eventfd_read(source->fd, &count);
}

static void no_way_of_waking_the_engine_is_lost(void **state) {
    (void)state;
    enum { ROUNDS = 600 };
    f.source = (struct engine_source){source_poll, source_sleep, source_woke, eventfd(0, EFD_NONBLOCK)};
    f.config.source = &f.source;
    start();
    for (int i = 0; i < ROUNDS; i++) {
        struct doubling doubling;
        struct request *request = prepare(&doubling, (float)i);
        if (i % 3 == 0)
            engine_submit(f.engine, request);
        else
            f.offered = &doubling;
        if (i % 3 == 1)
            engine_wake(f.engine);
        if (i % 3 == 2)
            eventfd_write(f.source.fd, 1);
        /* Seeing the answer at once makes the next request race with the engine's falling asleep. */
        for (int spins = 0; spins < 20000 && !doubling.done; spins++)
            continue;
        expect(&doubling, STATUS_OK);
    }
    assert_int_equal(totals().requests, ROUNDS);
    engine_stop(f.engine);
    f.engine = NULL;
    close(f.source.fd);
}

static void internal_requests_neither_count_nor_start_spinning(void **state) {
    (void)state;
    f.config.spin_us = f.config.max_delay_us = FOREVER_US;
    f.config.probe_ms = 1;
    assert_true(engine_start(&f.config, &f.engine, &error));
    float c[2];
    assert_true(engine_try_matrix(f.engine, &f.matrix, (float[]){3, -4}, 2, c, &error));
    assert_true(c[0] == 6 && c[1] == -8);
    unsigned rests = f.rests;
    unsigned probes = f.probes;
    WAIT_UNTIL(f.rests > rests + 2 && f.probes > probes + 2);
    assert_int_equal(totals().requests + totals().batches, 0);
}

static void a_request_starts_spinning_and_probes_go_on(void **state) {
    (void)state;
    f.config.spin_us = FOREVER_US;
    f.config.probe_ms = 1;
    start();
    struct doubling doubling;
    engine_submit(f.engine, prepare(&doubling, 1));
    expect(&doubling, STATUS_OK);
    unsigned rests = f.rests;
    uint64_t then_ns = clock_now_ns();
    WAIT_UNTIL(engine_vitals(f.engine, then_ns).checked_age_ns == 0);
    assert_int_equal(f.rests, rests);
}

static void spinning_ends(void **state) {
    (void)state;
    f.config.spin_us = 1000;
    start();
    WAIT_UNTIL(f.rests == 1);
    struct doubling doubling;
    engine_submit(f.engine, prepare(&doubling, 1));
    expect(&doubling, STATUS_OK);
    WAIT_UNTIL(f.rests > 1 && engine_vitals(f.engine, UINT64_MAX).stalled_ns == 0);
}

static void the_engine_wakes_for_a_steady_caller_and_then_sleeps_for_good(void **state) {
    (void)state;
    f.config.spin_us = 1000;
    f.faulty.warm_up = counted_warm_up;
    start();
    uint64_t last_ns = clock_now_ns() + PATIENCE_S * 1000000000ULL;
    while (f.warm_ups == 0 && clock_now_ns() < last_ns) {
        struct doubling doubling;
        usleep(10000 - clock_now_ns() / 1000 % 10000);
        engine_submit(f.engine, prepare(&doubling, 1));
        expect(&doubling, STATUS_OK);
    }
    assert_int_not_equal(f.warm_ups, 0);
    usleep(30000);
    WAIT_UNTIL(engine_vitals(f.engine, UINT64_MAX).stalled_ns == 0);
    unsigned warm_ups = f.warm_ups;
    usleep(30000);
    assert_int_equal(f.warm_ups, warm_ups);
}

static unsigned rests_in_20_ms(void) {
    unsigned before = f.rests;
    usleep(20000);
    return f.rests - before;
}

static unsigned rests_after_a_request(void) {
    struct doubling doubling;
    engine_submit(f.engine, prepare(&doubling, 1));
    expect(&doubling, STATUS_OK);
    return rests_in_20_ms();
}

static void the_engine_sleeps_in_short_steps_until_a_frequent_caller_has_gone(void **state) {
    (void)state;
    f.config.spin_us = 1000;
    f.faulty.warm_up = counted_warm_up;
    start();
    WAIT_UNTIL(rests_after_a_request() > 10);
    WAIT_UNTIL(rests_in_20_ms() == 0);
}

static void a_sleeping_engine_keeps_timeouts_and_a_stop_answers_the_rest(void **state) {
    (void)state;
    f.config.max_delay_us = FOREVER_US;
    start();
    struct doubling held;
    struct doubling late;
    engine_submit(f.engine, prepare(&held, 1));
    prepare(&late, 2)->timeout_us = 2000;
    late.request.accepted_ns = clock_now_ns();
    engine_submit(f.engine, &late.request);
    expect(&late, STATUS_TIMEOUT);
    assert_false(held.done);
    engine_stop(f.engine);
    f.engine = NULL;
    assert_true(held.done);
    expect(&held, STATUS_OK);
}

static void expect_failure(const char *cause) {
    WAIT_UNTIL(f.failures > 0);
    assert_error(&f.failure, STATUS_DEVICE_FAILED, cause);
    assert_true(engine_vitals(f.engine, clock_now_ns()).failed);
    struct doubling later;
    engine_submit(f.engine, prepare(&later, 1));
    expect(&later, STATUS_DEVICE_FAILED);
    assert_int_equal(f.failures, 1);
}

static void a_device_error_fails_all_that_waits_and_all_that_follows(void **state) {
    (void)state;
    f.config.max_rows = 1;
    start();
    f.fault = FAULT_HANG;
    struct doubling waiting[BACKEND_IN_FLIGHT + 2];
    for (size_t i = 0; i < COUNT_OF(waiting); i++)
        engine_submit(f.engine, prepare(&waiting[i], 1));
    WAIT_UNTIL(totals().queued_rows >= 2 && engine_vitals(f.engine, clock_now_ns()).slice_age_ns > 0);
    f.fault = FAULT_ERROR;
    for (size_t i = 0; i < COUNT_OF(waiting); i++)
        expect(&waiting[i], STATUS_DEVICE_FAILED);
    expect_failure("an illegal access");
}

static void a_hang_fails_the_device(void **state) {
    (void)state;
    f.config.hang_ms = 300;
    start();
    f.fault = FAULT_HANG;
    struct doubling doubling;
    engine_submit(f.engine, prepare(&doubling, 1));
    expect(&doubling, STATUS_DEVICE_FAILED);
    expect_failure("health.hang_ms");
}

static void an_idle_device_that_stops_computing_is_found_out(void **state) {
    (void)state;
    f.config.probe_ms = 1;
    start();
    f.fault = FAULT_STALE;
    expect_failure("the checked product is wrong");
}

static void a_fault_seen_elsewhere_fails_the_device(void **state) {
    (void)state;
    start();
    error_set(&error, STATUS_DEVICE_FAILED, "lost during an upload");
    engine_fail(f.engine, &error);
    expect_failure("lost during an upload");
}

static void a_wrong_first_product_prevents_the_start(void **state) {
    (void)state;
    f.fault = FAULT_WRONG;
    assert_false(engine_start(&f.config, &f.engine, &error));
    assert_error(&error, STATUS_DEVICE_FAILED, "the checked product is wrong");
    assert_int_equal(f.failures, 0);
}

static void note_core(struct request *request) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    if (CPU_COUNT(&cores) == 1 && CPU_ISSET(f.config.cpu, &cores))
        on_done(request);
}

static void the_thread_is_pinned_or_the_core_is_refused(void **state) {
    (void)state;
    f.config.cpu = 1 << 20;
    assert_false(engine_start(&f.config, &f.engine, &error));
    assert_error(&error, STATUS_BAD_REQUEST, "engine.cpu");
    f.config.cpu = sched_getcpu();
    start();
    struct doubling doubling;
    prepare(&doubling, 1)->done = note_core;
    engine_submit(f.engine, &doubling.request);
    expect(&doubling, STATUS_OK);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(no_way_of_waking_the_engine_is_lost),
        TEST(internal_requests_neither_count_nor_start_spinning),
        TEST(a_request_starts_spinning_and_probes_go_on),
        TEST(spinning_ends),
        TEST(the_engine_wakes_for_a_steady_caller_and_then_sleeps_for_good),
        TEST(the_engine_sleeps_in_short_steps_until_a_frequent_caller_has_gone),
        TEST(a_sleeping_engine_keeps_timeouts_and_a_stop_answers_the_rest),
        TEST(a_device_error_fails_all_that_waits_and_all_that_follows),
        TEST(a_hang_fails_the_device),
        TEST(an_idle_device_that_stops_computing_is_found_out),
        TEST(a_fault_seen_elsewhere_fails_the_device),
        TEST(a_wrong_first_product_prevents_the_start),
        TEST(the_thread_is_pinned_or_the_core_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

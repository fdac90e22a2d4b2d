#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

#include "proto/clock.h"
#include "tests/clients/c/cases.h"

enum { MANY = 20000 }; /* rows, which are more than a socket's buffer takes */

static uint16_t a[MANY * W_K], c[MANY * W_N];

/* Sets up whatever shared memory such a request needs. */
static mmd_request warm_up(mmd_client *client, uint64_t m) {
    fill_rows(a, m * W_K, 1);
    mmd_request request = request_for(a, c, m);
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
    memset(c, 0, request.c_bytes);
    return request;
}

static void a_wait_that_ran_out_can_be_resumed(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    mmd_request request = warm_up(client, MANY);
    pause_daemon();
    assert_ok(mmd_submit(client, &request));
    uint64_t start_ns = clock_now_ns();
    assert_status(mmd_wait(client, NULL, 0), MMD_PENDING);
    assert_status(mmd_wait(client, NULL, 15000), MMD_PENDING);
    assert_true(clock_now_ns() - start_ns >= 15000000);
    resume_daemon();
    assert_ok(mmd_wait(client, NULL, MMD_FOREVER));
    assert_same_as_payload(&request);
    mmd_close(client);
}

static void abandoning_gives_plain_memory_back(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    mmd_request request = warm_up(client, MANY);
    request.a = memcpy(test_malloc(sizeof a), a, sizeof a);
    pause_daemon();
    assert_status(mmd_gemm(client, &request, NULL, 1000), MMD_PENDING);
    assert_int_equal(mmd_outstanding(client), 0);
    test_free((void *)request.a);
    resume_daemon();

    uint16_t row[W_N];
    request = request_for(a, row, 1);
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
    assert_same_as_payload(&request);
    for (size_t i = 0; i < COUNT_OF(c); i++)
        assert_int_equal(c[i], 0);
    mmd_close(client);
}

static void setup_that_ran_out_of_time_is_not_repeated(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    mmd_request request = request_for(a, c, 1);
    pause_daemon();
    for (int i = 0; i < 3; i++)
        assert_status(mmd_gemm(client, &request, NULL, 500), MMD_PENDING);
    resume_daemon();
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
    assert_int_equal(count_mappings(),
                     transport == MMD_TRANSPORT_RING ? 2 : transport == MMD_TRANSPORT_REGIONS);
    mmd_close(client);

    client = connect_with((mmd_options){.timeout_us = 1000});
    pause_daemon();
    assert_status(mmd_info(client, NULL), MMD_PENDING);
    resume_daemon();
    mmd_set_timeout(client, 0);
    assert_ok(mmd_reload(client, NULL));
    mmd_close(client);
}

static void a_put_given_up_half_sent_never_takes_effect(void **state) {
    (void)state;
    mmd_client *client = connect_default(), *other = connect_default();
    mmd_request request = warm_up(client, 1);
    static uint16_t zeros[BIG_N][MANY];
    mmd_weights weights = {sizeof weights, MMD_F16, "table", "older", BIG_N, MANY, .b = zeros};
    mmd_set_timeout(client, 1000);
    pause_daemon();
    assert_status(mmd_put(client, &weights, NULL), MMD_PENDING);
    resume_daemon();
    weights.label = "newer";
    weights.n = 1;
    assert_ok(mmd_put(other, &weights, NULL));

    mmd_matrix matrix = {.size = sizeof matrix};
    mmd_set_timeout(client, 0);
    assert_ok(mmd_describe(client, "table", &matrix));
    assert_string_equal(matrix.label, "newer");
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
    mmd_close(client);
    mmd_close(other);
}

static void a_table_write_given_up_half_sent_ends_the_connection(void **state) {
    (void)state;
    static int64_t ids[MANY * W_K] = {7};
    for (size_t i = 1; i < COUNT_OF(ids); i++)
        ids[i] = ids[i - 1] + 1;
    mmd_client *client = connect_with((mmd_options){.timeout_us = 1000}), *other = connect_default();
    mmd_table table = {sizeof table, .name = "rows", .dim = 1};
    assert_ok(mmd_table_create(other, &table));
    pause_daemon();
    assert_status(mmd_table_delete(client, "rows", ids, COUNT_OF(ids), NULL), MMD_PENDING);
    resume_daemon();
    mmd_rows row = {sizeof row, MMD_F32, 1, 1, ids, .vectors = &(float){1}};
    assert_ok(mmd_table_upsert(other, "rows", &row));

    mmd_set_timeout(client, 0);
    assert_status(mmd_info(client, NULL), MMD_DISCONNECTED);
    assert_ok(mmd_table_describe(other, "rows", &table));
    assert_int_equal(table.rows, 1);
    assert_ok(mmd_table_drop(other, "rows"));
    mmd_close(client);
    mmd_close(other);
}

static void on_alarm(int number) {
    (void)number;
}

static void signals_end_a_wait_only_on_request(void **state) {
    (void)state;
    mmd_client *patient = connect_default(),
               *client = connect_with((mmd_options){.flags = MMD_INTERRUPTIBLE});
    mmd_request request = warm_up(patient, 1);
    warm_up(client, 1);
    pause_daemon();
    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL);
    assert_status(mmd_gemm(patient, &request, NULL, 25000), MMD_PENDING);
    assert_ok(mmd_submit(client, &request));
    assert_status(mmd_wait(client, NULL, PATIENCE_US), MMD_INTERRUPTED);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    resume_daemon();
    assert_ok(mmd_wait(client, NULL, PATIENCE_US));
    assert_same_as_payload(&request);
    mmd_close(patient);
    mmd_close(client);
}

static void a_poll_loop_needs_no_other_wait(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    struct pollfd watched = {.events = POLLIN};
    assert_ok(mmd_poll_fd(client, &watched.fd));
    mmd_request request = warm_up(client, MANY);
    for (int round = 0; round < 50; round++) {
        request.m = round == 0 ? MANY : 1;
        if (round == 0)
            pause_daemon();
        assert_ok(mmd_submit(client, &request));
        if (round == 0) {
            assert_status(mmd_wait(client, NULL, 0), MMD_PENDING);
            assert_int_equal(poll(&watched, 1, 0), 0);
            resume_daemon();
            assert_int_equal(poll(&watched, 1, PATIENCE_US / 1000), 1);
        }
        mmd_status status;
        while ((status = mmd_wait(client, NULL, 0)) == MMD_PENDING)
            assert_int_equal(poll(&watched, 1, PATIENCE_US / 1000), 1);
        assert_ok(status);
    }
    request.m = MANY;
    assert_same_as_payload(&request);
    assert_status(mmd_wait(client, NULL, 0), MMD_IDLE);
    assert_int_equal(poll(&watched, 1, 0), 0);
    mmd_close(client);
}

/* Against a daemon that sleeps at once, each request lands somewhere else in its going to sleep. A wakeup
 * that was lost would show as a wait that lasted for the whole of its time. */
static void no_wakeup_is_lost(void **state) {
    (void)state;
    static const int64_t spins_us[] = {MMD_SPIN_NEVER, 3, 20};
    unsigned seed = 1;
    for (size_t i = 0; i < COUNT_OF(spins_us); i++) {
        mmd_client *client = connect_with((mmd_options){.spin_us = spins_us[i], .depth = 1});
        mmd_request request = warm_up(client, 1);
        for (int round = 0; round < 700; round++) {
            uint64_t start_ns = clock_now_ns() + (uint64_t)(rand_r(&seed) % 4000);
            while (clock_now_ns() < start_ns) {
            }
            assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
            assert_true(clock_now_ns() - start_ns < PATIENCE_US * 1000ULL);
        }
        mmd_close(client);
    }
}

static void a_dead_daemon_is_noticed(void **state) {
    (void)state;
    mmd_client *clients[6];
    mmd_request request = request_for(a, c, 1);
    for (size_t i = 0; i < COUNT_OF(clients); i++) {
        transport = (mmd_transport)(MMD_TRANSPORT_PAYLOAD + i % 3);
        clients[i] = connect_with((mmd_options){.spin_us = i < 3 ? MMD_SPIN_ALWAYS : MMD_SPIN_NEVER});
        warm_up(clients[i], 1);
    }
    pause_daemon();
    for (size_t i = 0; i < 2 * COUNT_OF(clients); i++) {
        request.tag = i % 2;
        assert_ok(mmd_submit(clients[i / 2], &request));
    }
    kill_daemon();
    for (size_t i = 0; i < COUNT_OF(clients); i++) {
        mmd_result result = {.size = sizeof result};
        for (uint64_t tag = 0; tag < 2; tag++) {
            assert_status(mmd_wait(clients[i], &result, MMD_FOREVER), MMD_DISCONNECTED);
            assert_int_equal(result.tag, tag);
        }
        assert_status(mmd_submit(clients[i], &request), MMD_DISCONNECTED);
        assert_status(mmd_info(clients[i], NULL), MMD_DISCONNECTED);
        assert_true(mmd_status_retry(MMD_DISCONNECTED));
        mmd_close(clients[i]);
    }
    assert_int_equal(count_mappings(), 0);
}

const struct CMUnitTest wait_cases[] = {
    cmocka_unit_test(a_wait_that_ran_out_can_be_resumed),
    cmocka_unit_test(abandoning_gives_plain_memory_back),
    cmocka_unit_test(setup_that_ran_out_of_time_is_not_repeated),
    cmocka_unit_test(a_put_given_up_half_sent_never_takes_effect),
    cmocka_unit_test(a_table_write_given_up_half_sent_ends_the_connection),
    cmocka_unit_test(signals_end_a_wait_only_on_request),
    cmocka_unit_test(a_poll_loop_needs_no_other_wait),
    cmocka_unit_test(no_wakeup_is_lost),
    cmocka_unit_test(a_dead_daemon_is_noticed),
    {0},
};

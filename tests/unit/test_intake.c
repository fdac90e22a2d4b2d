/* Which long payloads are read, round by round. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/front/socket/intake.h"

enum { SEATS = 5, ALL = (1 << SEATS) - 1 };

static uv_loop_t loop;
static struct service service;
static struct intake intake;
static struct intake_seat seats[SEATS];
static unsigned was_read; /* a bit for each seat */

static void on_read(struct intake_seat *seat, uint64_t waited_ms) {
    (void)waited_ms;
    was_read |= 1U << (seat - seats);
}

static int set_up(void **state) {
    (void)state;
    struct error error;
    service = (struct service){.loop = &loop};
    intake = (struct intake){.service = &service};
    for (size_t i = 0; i < SEATS; i++) {
        seats[i] = (struct intake_seat){.read = on_read};
        intake_update(&intake, &seats[i], true);
    }
    return uv_loop_init(&loop) != 0 || !mailbox_open(&loop, 0, &service.mailbox, &error);
}

static int tear_down(void **state) {
    (void)state;
    mailbox_close(service.mailbox);
    uv_run(&loop, UV_RUN_DEFAULT);
    return uv_loop_close(&loop);
}

/* Returns the seats that were read. */
static unsigned run_round(unsigned readable) {
    was_read = 0;
    for (size_t i = 0; i < SEATS; i++) {
        if ((readable >> i & 1) != 0)
            assert_true(intake_defers(&intake, &seats[i]));
    }
    uv_run(&loop, UV_RUN_NOWAIT);
    return was_read;
}

static void test_the_oldest_with_bytes_waiting_are_read(void **state) {
    (void)state;
    assert_int_equal(run_round(0x1c), 0x0c);
    assert_int_equal(run_round(ALL), 0x03);
    intake_update(&intake, &seats[0], false);
    intake_update(&intake, &seats[2], false);
    assert_int_equal(run_round(0x1a), 0x0a);
    assert_false(intake_defers(&intake, &seats[0]));
}

static void test_endless_payloads_take_turns(void **state) {
    (void)state;
    unsigned ever_read = 0;
    for (int round = 0; round < 200; round++)
        ever_read |= run_round(ALL);
    assert_int_equal(ever_read, ALL);
}

static void test_two_payloads_are_read_at_once(void **state) {
    (void)state;
    for (size_t i = 2; i < SEATS; i++)
        intake_update(&intake, &seats[i], false);
    assert_false(intake_defers(&intake, &seats[1]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_the_oldest_with_bytes_waiting_are_read, set_up, tear_down),
        cmocka_unit_test_setup_teardown(test_endless_payloads_take_turns, set_up, tear_down),
        cmocka_unit_test_setup_teardown(test_two_payloads_are_read_at_once, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The parts of dropping refused payloads that need no loop: the sink and the allowance. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/front/transfer/allowance.h"
#include "daemon/front/transfer/sink.h"

enum { PAYLOAD_BYTES = 150001, MS = 1000000 };

/* With `spare_fds` below 3 there is no room for the pipe. */
static void drop_a_payload(int spare_fds) {
    static char bytes[PAYLOAD_BYTES + 1];
    bytes[PAYLOAD_BYTES] = '{';
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    assert_int_equal(send(fds[1], bytes, sizeof bytes, 0), sizeof bytes);
    int first_free = dup(fds[0]);
    close(first_free);
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)first_free + (rlim_t)spare_fds, limit.rlim_max});

    struct sink sink = {0};
    for (ssize_t left = PAYLOAD_BYTES; left > 0;) {
        ssize_t got = sink_drop(&sink, fds[0], (uint64_t)left);
        assert_in_range(got, 1, left);
        left -= got;
    }
    setrlimit(RLIMIT_NOFILE, &limit);
    char next = 0;
    assert_int_equal(recv(fds[0], &next, 1, 0), 1);
    assert_int_equal(next, '{');
    assert_int_equal(sink_drop(&sink, fds[0], 1), -1);
    assert_int_equal(errno, EAGAIN);
    shutdown(fds[1], SHUT_WR);
    assert_int_equal(sink_drop(&sink, fds[0], 1), 0);
    sink_close(&sink);
    for (int fd = first_free; fd < first_free + spare_fds; fd++)
        assert_int_equal(fcntl(fd, F_GETFD), -1);
    close(fds[0]);
    close(fds[1]);
}

static void test_the_sink_drops_exactly_with_or_without_a_pipe(void **state) {
    (void)state;
    for (int spare_fds = 0; spare_fds <= 3; spare_fds++)
        drop_a_payload(spare_fds);
}

static void test_the_allowance_gives_a_burst_and_then_its_share(void **state) {
    (void)state;
    struct allowance allowance = {.percent = 10, .burst_ns = 20ULL * MS};
    for (uint64_t start_ms = 5000; start_ms < 200000; start_ms += 100000) { /* a rest saves up no more */
        uint64_t spent_ms = 0;
        for (uint64_t now_ms = start_ms; now_ms < start_ms + 1000; now_ms++) {
            for (; allowance_is_left(&allowance, now_ms * MS) && spent_ms < 1000; spent_ms++)
                allowance_spend(&allowance, MS, now_ms * MS);
            if (now_ms == start_ms)
                assert_int_equal(spent_ms, 20);
        }
        assert_int_equal(spent_ms, 20 + 100);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_sink_drops_exactly_with_or_without_a_pipe),
        cmocka_unit_test(test_the_allowance_gives_a_burst_and_then_its_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

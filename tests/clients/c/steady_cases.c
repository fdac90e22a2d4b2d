/* Counts the library's calls to the allocator and to its sockets, which the linker sends through here. */
#include <stdatomic.h>
#include <sys/socket.h>

#include "tests/clients/c/cases.h"

static atomic_int allocations, socket_calls;

#define COUNTED(counter, type, name, parameters, arguments)                                                  \
    type __real_##name parameters;                                                                           \
    type __wrap_##name parameters;                                                                           \
    type __wrap_##name parameters {                                                                          \
        (counter)++;                                                                                         \
        return __real_##name arguments;                                                                      \
    }

// clang-format off
COUNTED(allocations, void *, malloc, (size_t bytes), (bytes))
COUNTED(allocations, void *, calloc, (size_t count, size_t bytes), (count, bytes))
COUNTED(allocations, void *, realloc, (void *old, size_t bytes), (old, bytes))
COUNTED(socket_calls, ssize_t, send, (int fd, const void *data, size_t bytes, int flags), (fd, data, bytes, flags))
COUNTED(socket_calls, ssize_t, sendmsg, (int fd, const struct msghdr *header, int flags), (fd, header, flags))
COUNTED(socket_calls, ssize_t, recvmsg, (int fd, struct msghdr *header, int flags), (fd, header, flags))
// clang-format on

static void the_steady_path_stays_out_of_malloc_and_the_kernel(void **state) {
    (void)state;
    enum { DEPTH = 32 };
    static uint16_t a[W_K], c[DEPTH][W_N];
    mmd_client *client = connect_default();
    for (int round = 0; round < 2; round++) { /* the first sets things up */
        if (round == 1)
            pause_daemon();
        allocations = socket_calls = 0;
        for (int i = 0; i < DEPTH; i++) {
            mmd_request request = request_for(a, c[i], 1);
            assert_ok(mmd_submit(client, &request));
        }
        int calls_to_submit = socket_calls;
        resume_daemon();
        for (int i = 0; i < DEPTH; i++)
            assert_ok(mmd_wait(client, NULL, PATIENCE_US));
        if (round == 1 && transport == MMD_TRANSPORT_RING)
            assert_in_range(calls_to_submit, 0, 1); /* the wakeup */
        else
            assert_true(calls_to_submit > 1);
    }
    assert_int_equal(allocations, 0);
    mmd_close(client);
}

const struct CMUnitTest steady_cases[] = {
    cmocka_unit_test(the_steady_path_stays_out_of_malloc_and_the_kernel),
    {0},
};

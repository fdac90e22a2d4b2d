#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/clients/c/cases.h"

static mmd_request request_in(mmd_buffer *a, mmd_buffer *c, unsigned seed) {
    fill_rows(mmd_buffer_data(a), W_K, seed);
    return request_for(mmd_buffer_data(a), mmd_buffer_data(c), 1);
}

static void buffers_outlive_their_client(void **state) {
    (void)state;
    int descriptors = count_descriptors(), fd;
    mmd_client *client = connect_default();
    mmd_buffer *a = new_buffer(client, W_K * 2), *c = new_buffer(client, 4000),
               *busy = new_buffer(client, 256);
    mmd_request request = request_in(a, c, 1), dropped = request_in(a, busy, 1);
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
    assert_ok(mmd_submit(client, &dropped));
    assert_ok(mmd_poll_fd(client, &fd));
    mmd_buffer_free(busy);
    mmd_close(client);
    assert_int_equal(count_descriptors(), descriptors);

    assert_false(mmd_buffer_busy(a));
    assert_same_as_payload(&request);
    assert_int_equal(count_mappings(), 2);
    mmd_buffer_free(a);
    mmd_buffer_free(c);
    assert_int_equal(count_mappings(), 0);
}

static void buffers_never_overlap_and_are_reused(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    mmd_buffer *held[64] = {0};
    unsigned seed = 1;
    for (int round = 0; round < 3000; round++) {
        int at = rand_r(&seed) % (int)COUNT_OF(held);
        if (held[at] != NULL) {
            const unsigned char *data = mmd_buffer_data(held[at]);
            assert_true(data[0] == at && data[mmd_buffer_bytes(held[at]) - 1] == at);
        }
        mmd_buffer_free(held[at]);
        size_t bytes = (size_t)rand_r(&seed) % 5000;
        held[at] = new_buffer(client, bytes);
        assert_in_range(mmd_buffer_bytes(held[at]), bytes, bytes + bytes / 4 + 256);
        assert_int_equal((uintptr_t)mmd_buffer_data(held[at]) % 256, 0);
        assert_int_equal(mmd_buffer_fd(held[at]), -1);
        memset(mmd_buffer_data(held[at]), at, mmd_buffer_bytes(held[at]));
    }
    assert_in_range(count_mappings(), 1, 13); /* one for each size class */
    for (size_t i = 0; i < COUNT_OF(held); i++)
        mmd_buffer_free(held[i]);
    mmd_buffer *huge;
    assert_status(mmd_buffer_alloc(client, SIZE_MAX, &huge), MMD_TOO_LARGE);
    assert_status(mmd_buffer_alloc(client, (size_t)1 << 45, &huge), MMD_TOO_LARGE);
    assert_null(huge);
    assert_int_equal(count_mappings(), 0); /* given back to make room */
    mmd_close(client);
}

static void a_busy_buffer_is_not_reused(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    mmd_buffer *a = new_buffer(client, 256), *c = new_buffer(client, 256);
    mmd_request request = request_in(a, c, 1);
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
    assert_false(mmd_buffer_busy(c));

    pause_daemon();
    assert_status(mmd_gemm(client, &request, NULL, 1000), MMD_PENDING);
    assert_true(mmd_buffer_busy(a) && mmd_buffer_busy(c));
    assert_status(mmd_wait(client, NULL, 0), MMD_PENDING);
    mmd_buffer_free(c);
    mmd_buffer *other = new_buffer(client, 256);
    assert_ptr_not_equal(mmd_buffer_data(other), request.c);
    resume_daemon();

    assert_status(mmd_wait(client, NULL, PATIENCE_US), MMD_IDLE);
    assert_false(mmd_buffer_busy(a));
    c = new_buffer(client, 256);
    assert_ptr_equal(mmd_buffer_data(c), request.c);
    mmd_buffer_free(a);
    mmd_buffer_free(c);
    mmd_buffer_free(other);
    mmd_close(client);
}

enum { THREAD_BUFFERS = 500 };

static void *free_all(void *buffers) {
    for (int i = 0; i < THREAD_BUFFERS; i++)
        mmd_buffer_free(((mmd_buffer **)buffers)[i]);
    return NULL;
}

static void other_threads_free_while_the_client_works_and_closes(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    mmd_buffer *buffers[2][THREAD_BUFFERS];
    pthread_t threads[2];
    for (int t = 0; t < 2; t++) {
        for (int i = 0; i < THREAD_BUFFERS; i++)
            buffers[t][i] = new_buffer(client, 1000);
        assert_int_equal(pthread_create(&threads[t], NULL, free_all, buffers[t]), 0);
    }
    mmd_close(client);
    for (int t = 0; t < 2; t++)
        pthread_join(threads[t], NULL);
    assert_int_equal(count_mappings(), 0);
}

/* Waits to be told, and then finds its result as it was at the fork. */
static int run_child(mmd_client *client, mmd_buffer *c, const mmd_request *request, int go_fd) {
    char before[W_N * 2], go;
    memcpy(before, request->c, sizeof before);
    bool refused = mmd_gemm(client, request, NULL, 0) == MMD_FORKED && mmd_info(client, NULL) == MMD_FORKED;
    mmd_close(client);
    bool kept = write(go_fd, "", 1) == 1 && read(go_fd, &go, 1) == 1 &&
                memcmp(before, request->c, sizeof before) == 0;
    mmd_buffer_free(c);
    return refused && kept ? 0 : 1;
}

static void a_fork_harms_neither_side(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    mmd_buffer *a = new_buffer(client, 256), *c = new_buffer(client, 256);
    mmd_request request = request_in(a, c, 1);
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));

    int ends[2], status;
    char go;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    pid_t child = fork();
    if (child == 0)
        _exit(close(ends[0]) != 0 || run_child(client, c, &request, ends[1]));
    close(ends[1]);
    assert_int_equal(read(ends[0], &go, 1), 1);

    mmd_buffer_free(c);
    c = new_buffer(client, 256);
    request = request_in(a, c, 2);
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
    assert_same_as_payload(&request);
    assert_int_equal(write(ends[0], "", 1), 1);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    mmd_buffer_free(a);
    mmd_buffer_free(c);
    mmd_close(client);
}

static void running_out_of_descriptors_fails_one_call(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}), 0);
    mmd_buffer *buffer;
    mmd_status status = mmd_buffer_alloc(client, 1, &buffer);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
    assert_status(status, MMD_NO_RESOURCES);
    mmd_buffer_free(new_buffer(client, 1));
    mmd_close(client);
}

/* Rows go into device memory as one product's result and come out as the next one's input. */
static void device_buffers_are_zeroed_and_usable(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    const char *info;
    assert_ok(mmd_info(client, &info));
    mmd_buffer *device;
    if (strstr(info, "\"cuda\"") == NULL) {
        assert_status(mmd_buffer_alloc_device(client, 1, &device), MMD_BAD_REQUEST);
        assert_non_null(strstr(mmd_last_error(), "no device memory"));
        mmd_close(client);
        return;
    }
    uint16_t a[BIG_K], middle[BIG_N], c[BIG_N], zeros[BIG_N] = {0};
    fill_rows(a, BIG_K, 1);
    mmd_request plain = {.size = sizeof plain, .matrix = "big", .m = 1, .k = BIG_K, .dtype = MMD_F16};
    plain.c_bytes = sizeof c;
    for (int round = 0; round < 2; round++) {
        assert_ok(mmd_buffer_alloc_device(client, 1000, &device));
        assert_true(mmd_buffer_data(device) == NULL && mmd_buffer_fd(device) >= 0);
        mmd_request in = plain, out = plain;
        in.a = a, in.c_buffer = device, in.c_offset = 32;
        out.a_buffer = device, out.a_offset = 32, out.c = c;
        assert_ok(mmd_gemm(client, &out, NULL, PATIENCE_US));
        assert_memory_equal(c, zeros, sizeof c);
        assert_ok(mmd_gemm(client, &in, NULL, PATIENCE_US));
        assert_ok(mmd_gemm(client, &out, NULL, PATIENCE_US));
        mmd_buffer_free(device);
    }
    plain.a = a, plain.c = middle;
    assert_ok(mmd_gemm(client, &plain, NULL, PATIENCE_US));
    plain.a = middle, plain.c = c;
    assert_same_as_payload(&plain);
    mmd_close(client);
}

const struct CMUnitTest buffer_cases[] = {
    cmocka_unit_test(buffers_outlive_their_client),
    cmocka_unit_test(buffers_never_overlap_and_are_reused),
    cmocka_unit_test(a_busy_buffer_is_not_reused),
    cmocka_unit_test(other_threads_free_while_the_client_works_and_closes),
    cmocka_unit_test(a_fork_harms_neither_side),
    cmocka_unit_test(running_out_of_descriptors_fails_one_call),
    cmocka_unit_test(device_buffers_are_zeroed_and_usable),
    {0},
};

/* client_cases TRANSPORT CASE */
#include "tests/clients/c/cases.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "proto/dtype.h"

mmd_transport transport;

void check_status(mmd_status status, mmd_status wanted, const char *file, int line) {
    if (status == wanted)
        return;
    print_error("wanted %s, got %s: %s\n", mmd_status_name(wanted), mmd_status_name(status),
                mmd_last_error());
    _fail(file, line);
    abort();
}

mmd_client *connect_with(mmd_options options) {
    options.size = sizeof options;
    options.transport = transport;
    mmd_client *client;
    assert_ok(mmd_connect(&options, &client));
    return client;
}

mmd_client *connect_default(void) {
    return connect_with((mmd_options){0});
}

mmd_buffer *new_buffer(mmd_client *client, size_t bytes) {
    mmd_buffer *buffer;
    assert_ok(mmd_buffer_alloc(client, bytes, &buffer));
    return buffer;
}

void fill_rows(void *a, size_t count, unsigned seed) {
    for (size_t i = 0; i < count; i++) {
        float value = (float)(rand_r(&seed) % 2001 - 1000) / 500;
        dtype_narrow(DTYPE_F16, &value, (char *)a + 2 * i, 1);
    }
}

mmd_request request_for(const void *a, void *c, uint64_t m) {
    return (mmd_request){.size = sizeof(mmd_request),
                         .m = m,
                         .k = W_K,
                         .dtype = MMD_F16,
                         .a = a,
                         .c = c,
                         .c_bytes = m * W_N * 2};
}

static mmd_client *reference_client;

void assert_same_as_payload(const mmd_request *request) {
    mmd_options options = {.size = sizeof options, .transport = MMD_TRANSPORT_PAYLOAD};
    if (reference_client == NULL)
        assert_ok(mmd_connect(&options, &reference_client));
    mmd_request again = *request;
    mmd_result result = {.size = sizeof result};
    again.c = test_malloc(request->c_bytes + 1);
    assert_ok(mmd_gemm(reference_client, &again, &result, PATIENCE_US));
    assert_memory_equal(request->c, again.c, result.bytes);
    test_free(again.c);
}

static pid_t daemon_pid(void) {
    const char *text = getenv("DAEMON_PID");
    pid_t pid = text != NULL ? (pid_t)strtol(text, NULL, 10) : 0;
    if (pid <= 1)
        abort();
    return pid;
}

static int count_lines(const char *path, const char *text) {
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return 0;
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, file) != NULL;)
        count += strstr(line, text) != NULL;
    fclose(file);
    return count;
}

static bool daemon_runs(void) {
    char path[512];
    snprintf(path, sizeof path, "/proc/%d/task", daemon_pid());
    DIR *threads = opendir(path);
    if (threads == NULL)
        abort();
    bool runs = false;
    for (const struct dirent *entry; (entry = readdir(threads)) != NULL;) {
        snprintf(path, sizeof path, "/proc/%d/task/%s/stat", daemon_pid(), entry->d_name);
        runs |= entry->d_name[0] != '.' && count_lines(path, ") T ") == 0;
    }
    closedir(threads);
    return runs;
}

void pause_daemon(void) {
    assert_int_equal(kill(daemon_pid(), SIGSTOP), 0);
    while (daemon_runs())
        usleep(200);
}

void resume_daemon(void) {
    assert_int_equal(kill(daemon_pid(), SIGCONT), 0);
}

void kill_daemon(void) {
    assert_int_equal(kill(daemon_pid(), SIGKILL), 0);
}

int count_mappings(void) {
    return count_lines("/proc/self/maps", "memfd:matmuld");
}

int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    if (folder == NULL)
        abort();
    int count = 0;
    while (readdir(folder) != NULL)
        count++;
    closedir(folder);
    return count;
}

int main(int argc, char **argv) {
    static const char *const transports[] = {"auto", "payload", "regions", "ring"};
    const struct CMUnitTest *const lists[] = {buffer_cases, product_cases, steady_cases, wait_cases};
    for (size_t i = 0; argc == 3 && i < COUNT_OF(transports); i++) {
        if (strcmp(argv[1], transports[i]) == 0)
            transport = (mmd_transport)i;
    }
    for (size_t i = 0; argc == 3 && i < COUNT_OF(lists); i++) {
        for (const struct CMUnitTest *test = lists[i]; test->name != NULL; test++) {
            if (strcmp(test->name, argv[2]) != 0)
                continue;
            const struct CMUnitTest chosen[] = {*test};
            int failed = cmocka_run_group_tests(chosen, NULL, NULL);
            mmd_close(reference_client);
            return failed;
        }
    }
    fputs("usage: client_cases auto|payload|regions|ring CASE\n", stderr);
    return 2;
}

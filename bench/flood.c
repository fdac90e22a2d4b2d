/* Sends one request over and over from many connections, checks every result against the first, and prints
 * what was completed and refused, as JSON.
 *
 *   flood ADDRESS REQUEST_FILE CLIENTS WARM_UP_SECONDS SECONDS
 *
 * ADDRESS is the socket's path, or a port on 127.0.0.1 for HTTP. Each client writes a whole request, reads
 * the reply and sends again at once. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "bench/flood_caller.h"
#include "clients/cli/histogram.h"
#include "proto/clock.h"

enum { CLIENTS_MAX = 1000 };

static struct {
    struct flood_target target;
    uint64_t counted_from_ns, end_ns;

    pthread_mutex_t lock; /* for the rest */
    struct histogram successes;
    uint64_t refusals;
} run = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void *keep_calling(void *unused) {
    (void)unused;
    struct flood_caller caller;
    flood_open(&caller, &run.target);
    for (uint64_t began_ns; (began_ns = clock_now_ns()) < run.end_ns;) {
        bool served = flood_call(&caller);
        uint64_t ended_ns = clock_now_ns();
        pthread_mutex_lock(&run.lock);
        run.refusals += !served;
        if (served && ended_ns >= run.counted_from_ns && ended_ns < run.end_ns)
            histogram_add(&run.successes, ended_ns - began_ns);
        pthread_mutex_unlock(&run.lock);
    }
    return NULL;
}

static void load_request(const char *path) {
    FILE *file = fopen(path, "rbe");
    struct stat about;
    if (file == NULL || fstat(fileno(file), &about) != 0)
        flood_fail(path);
    run.target.request_bytes = (size_t)about.st_size;
    char *request = malloc(run.target.request_bytes);
    if (request == NULL || fread(request, run.target.request_bytes, 1, file) != 1)
        flood_fail(path);
    run.target.request = request;
    (void)fclose(file);
}

int main(int argc, char **argv) {
    long count = argc == 6 ? strtol(argv[3], NULL, 10) : 0;
    if (count < 1 || count > CLIENTS_MAX) {
        (void)fputs("usage: flood ADDRESS REQUEST_FILE CLIENTS WARM_UP_SECONDS SECONDS\n", stderr);
        return 2;
    }
    run.target.address = argv[1];
    load_request(argv[2]);
    double warm_up_s = strtod(argv[4], NULL), seconds = strtod(argv[5], NULL);
    flood_learn_result(&run.target);

    static pthread_t threads[CLIENTS_MAX];
    run.counted_from_ns = clock_now_ns() + (uint64_t)(warm_up_s * 1e9);
    run.end_ns = run.counted_from_ns + (uint64_t)(seconds * 1e9);
    for (long i = 0; i < count; i++) {
        if (pthread_create(&threads[i], NULL, keep_calling, NULL) != 0)
            flood_fail("cannot start a thread");
    }
    for (long i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    json_t *json =
        json_pack("{s:f, s:o, s:I}", "completed_per_s", (double)run.successes.count / seconds, "successes",
                  histogram_to_json(&run.successes), "refusals", (json_int_t)run.refusals);
    json_dumpf(json, stdout, 0);
    json_decref(json);
    return 0;
}

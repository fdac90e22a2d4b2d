/* Sends one large request over and over from many connections, checks every result against the first, and
 * prints what was completed and refused, as JSON.
 *
 *   flood ADDRESS REQUEST_FILE CLIENTS WARM_UP_SECONDS SECONDS RATE
 *
 * ADDRESS is the socket's path, or a port on 127.0.0.1 for HTTP. With a RATE of 0 each client writes a whole
 * request, reads the reply and sends again at once; every tenth also notes when a refusal arrives. Beside ten
 * or more, one further client writes whole requests too, but pauses after each. Otherwise requests fall due
 * at RATE a second whatever became of earlier ones, and a client that sees a refusal hangs up and connects
 * again. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "bench/flood_caller.h"
#include "clients/cli/histogram.h"
#include "proto/clock.h"

enum { WATCHER_EVERY = 10, CLIENTS_MAX = 1000, PAUSE_NS = 100000000 };

static struct {
    struct flood_target target;
    double rate;
    uint64_t start_ns, counted_from_ns, end_ns;
    _Atomic uint64_t next_ticket;

    pthread_mutex_t lock; /* for the rest */
    uint64_t offered;
    struct histogram successes, refusal_arrivals, refused_calls;

    struct histogram patient_refusals; /* that client's own */
} run = {.lock = PTHREAD_MUTEX_INITIALIZER};

struct client {
    pthread_t thread;
    struct flood_caller caller;
};

static bool is_counted(uint64_t at_ns) {
    return at_ns >= run.counted_from_ns && at_ns < run.end_ns;
}

static void record(const struct flood_call *call) {
    pthread_mutex_lock(&run.lock);
    run.offered += is_counted(call->began_ns);
    if (!call->refused && is_counted(call->ended_ns))
        histogram_add(&run.successes, call->ended_ns - call->began_ns);
    /* A refusal that outlasts the run counts too. */
    if (call->refused && call->ended_ns >= run.counted_from_ns)
        histogram_add(&run.refused_calls, call->ended_ns - call->began_ns);
    if (call->refused && call->noticed_ns >= run.counted_from_ns)
        histogram_add(&run.refusal_arrivals, call->noticed_ns - call->began_ns);
    pthread_mutex_unlock(&run.lock);
}

/* False once the time is over. */
static bool await_turn(void) {
    uint64_t due_ns = run.start_ns;
    if (run.rate > 0)
        due_ns += (uint64_t)((double)atomic_fetch_add(&run.next_ticket, 1) * 1e9 / run.rate);
    if (due_ns >= run.end_ns)
        return false;
    struct timespec due = {(time_t)(due_ns / 1000000000), (long)(due_ns % 1000000000)};
    if (clock_now_ns() < due_ns)
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    return clock_now_ns() < run.end_ns;
}

static void *keep_calling(void *argument) {
    struct client *client = argument;
    while (await_turn()) {
        struct flood_call call = flood_call(&client->caller);
        record(&call);
    }
    return NULL;
}

static void *call_patiently(void *argument) {
    struct client *client = argument;
    while (nanosleep(&(struct timespec){.tv_nsec = PAUSE_NS}, NULL) == 0 && clock_now_ns() < run.end_ns) {
        struct flood_call call = flood_call(&client->caller);
        if (!call.refused)
            record(&call);
        else if (is_counted(call.began_ns))
            histogram_add(&run.patient_refusals, call.ended_ns - call.began_ns);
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

static void report(double seconds) {
    json_t *json = json_pack(
        "{s:f, s:f, s:o, s:o, s:o, s:o}", "offered_per_s", (double)run.offered / seconds, "completed_per_s",
        (double)run.successes.count / seconds, "successes", histogram_to_json(&run.successes),
        "refusal_arrivals", histogram_to_json(&run.refusal_arrivals), "refused_calls",
        histogram_to_json(&run.refused_calls), "patient_refusals", histogram_to_json(&run.patient_refusals));
    json_dumpf(json, stdout, 0);
    json_decref(json);
}

int main(int argc, char **argv) {
    long count = argc == 7 ? strtol(argv[3], NULL, 10) : 0;
    if (count < 1 || count > CLIENTS_MAX) {
        (void)fputs("usage: flood ADDRESS REQUEST_FILE CLIENTS WARM_UP_SECONDS SECONDS RATE\n", stderr);
        return 2;
    }
    run.target.address = argv[1];
    load_request(argv[2]);
    double warm_up_s = strtod(argv[4], NULL), seconds = strtod(argv[5], NULL);
    run.rate = strtod(argv[6], NULL);
    flood_learn_result(&run.target);

    static struct client clients[CLIENTS_MAX + 1];
    for (long i = 0; i < count; i++) {
        enum flood_manner manner = (i + 1) % WATCHER_EVERY == 0 ? FLOOD_WATCHES : FLOOD_WRITES_FIRST;
        flood_open(&clients[i].caller, &run.target, run.rate > 0 ? FLOOD_HANGS_UP : manner);
    }
    run.start_ns = clock_now_ns();
    run.counted_from_ns = run.start_ns + (uint64_t)(warm_up_s * 1e9);
    run.end_ns = run.counted_from_ns + (uint64_t)(seconds * 1e9);
    long threads = count + (run.rate == 0 && count >= WATCHER_EVERY);
    if (threads > count)
        flood_open(&clients[count].caller, &run.target, FLOOD_WRITES_FIRST);
    for (long i = 0; i < threads; i++) {
        if (pthread_create(&clients[i].thread, NULL, i < count ? keep_calling : call_patiently,
                           &clients[i]) != 0)
            flood_fail("cannot start a thread");
    }
    for (long i = 0; i < threads; i++)
        pthread_join(clients[i].thread, NULL);
    report(seconds);
    return 0;
}

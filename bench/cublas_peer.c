/* Times the in-process cuBLASLt trip and the link, and prints a JSON list with one entry for each job.
 *
 *   cublas_peer NxK JOB...
 *
 * A job is trip:M:SECONDS (closed loop), trip:M:SECONDS:RATE (RATE a second, timed from the intended start),
 * or link:M:SECONDS (M rows in and M results out at once). */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/cublas_trip.h"
#include "clients/cli/histogram.h"
#include "clients/cli/pace.h"
#include "proto/clock.h"

enum { JOBS_MAX = 256, SAMPLES_MIN = 9, WARM_UP_NS = 10000000 };

struct job {
    bool link;
    uint32_t m;
    double seconds, rate;
};

/* Reads a positive number that follows `separator`, and moves past it. Returns 0 if there is none. */
static double take_number(char **text, char separator) {
    if (**text != separator)
        return 0;
    double value = strtod(*text + 1, text);
    return value > 0 && value <= 1e9 ? value : 0;
}

static bool parse_job(char *text, struct job *job) {
    job->link = strncmp(text, "link", 4) == 0;
    if (!job->link && strncmp(text, "trip", 4) != 0)
        return false;
    text += 4;
    job->m = (uint32_t)take_number(&text, ':');
    job->seconds = take_number(&text, ':');
    job->rate = take_number(&text, ':');
    return *text == '\0' && job->m > 0 && job->seconds > 0;
}

static bool run_once(struct trip *trip, const struct job *job, struct error *error) {
    return job->link ? trip_copy_both_ways(trip, error) : trip_run(trip, error);
}

static bool measure(struct trip *trip, const struct job *job, struct histogram *latencies,
                    struct error *error) {
    for (uint64_t warm_ns = clock_now_ns() + WARM_UP_NS; clock_now_ns() < warm_ns;)
        if (!run_once(trip, job, error))
            return false;
    uint64_t start_ns = clock_now_ns();
    uint64_t end_ns = start_ns + (uint64_t)(job->seconds * 1e9);
    while (latencies->count < SAMPLES_MIN || clock_now_ns() < end_ns) {
        uint64_t due_ns = clock_now_ns();
        if (job->rate > 0) {
            due_ns = start_ns + (uint64_t)((double)(latencies->count + 1) * 1e9 / job->rate);
            pace_wait_until(due_ns);
        }
        if (!run_once(trip, job, error))
            return false;
        histogram_add(latencies, clock_now_ns() - due_ns);
    }
    return true;
}

static bool run_job(struct trip *trip, const struct job *job, json_t *results, struct error *error) {
    static struct histogram latencies;
    memset(&latencies, 0, sizeof latencies);
    if (!trip_plan(trip, job->m, error) || !measure(trip, job, &latencies, error))
        return false;
    json_t *result = histogram_to_json(&latencies);
    json_object_update_new(result,
                           json_pack("{ss sI sf sf}", "job", job->link ? "link" : "trip", "m",
                                     (json_int_t)job->m, "rate", job->rate, "kernel_us", trip->kernel_us));
    json_array_append_new(results, result);
    return true;
}

static int refuse_usage(void) {
    (void)fputs("usage: cublas_peer NxK {trip:M:SECONDS[:RATE] | link:M:SECONDS}...\n", stderr);
    return 2;
}

int main(int argc, char **argv) {
    int count = argc - 2;
    if (count < 1 || count > JOBS_MAX)
        return refuse_usage();
    char *rest = NULL;
    uint32_t n = (uint32_t)strtoul(argv[1], &rest, 10);
    uint32_t k = (uint32_t)take_number(&rest, 'x');
    if (n == 0 || k == 0 || *rest != '\0')
        return refuse_usage();
    static struct job jobs[JOBS_MAX];
    uint32_t max_m = 0;
    for (int i = 0; i < count; i++) {
        if (!parse_job(argv[i + 2], &jobs[i]))
            return refuse_usage();
        max_m = jobs[i].m > max_m ? jobs[i].m : max_m;
    }

    struct trip trip;
    struct error error;
    json_t *results = json_array();
    bool ok = trip_open(&trip, n, k, max_m, &error);
    for (int i = 0; ok && i < count; i++)
        ok = run_job(&trip, &jobs[i], results, &error);
    if (ok)
        ok = json_dumpf(results, stdout, JSON_REAL_PRECISION(6)) == 0 && puts("") >= 0;
    else
        (void)fprintf(stderr, "cublas_peer: %s\n", error.message);
    json_decref(results);
    return ok ? 0 : 1;
}

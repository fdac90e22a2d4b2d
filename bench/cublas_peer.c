/* Times the best in-process cuBLASLt trip and the link, and prints a JSON list with one entry for each job.
 *
 *   cublas_peer NxK f16|f32 JOB...
 *
 * A job is trip:M:SECONDS (closed loop), trip:M:SECONDS:RATE (RATE a second, timed from the intended start),
 * irregular:M:SECONDS:RATE (the same at random times), or link:M:SECONDS (M rows in and M results out at
 * once). A trip is timed in each of its four ways, each for SECONDS, and the way with the least median is
 * reported. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/cublas_trip.h"
#include "clients/cli/histogram.h"
#include "clients/cli/pace.h"
#include "proto/clock.h"

enum { JOBS_MAX = 256, SAMPLES_MIN = 9, WARM_UP_NS = 10000000 };

enum job_kind { JOB_TRIP, JOB_IRREGULAR, JOB_LINK, JOB_KINDS };
static const char *const job_names[JOB_KINDS] = {"trip", "irregular", "link"};

struct job {
    enum job_kind kind;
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
    size_t length = strcspn(text, ":");
    while (job->kind < JOB_KINDS && strncmp(text, job_names[job->kind], length) != 0)
        job->kind++;
    text += length;
    job->m = (uint32_t)take_number(&text, ':');
    job->seconds = take_number(&text, ':');
    job->rate = take_number(&text, ':');
    return job->kind < JOB_KINDS && *text == '\0' && job->m > 0 && job->seconds > 0;
}

static bool run_once(struct trip *trip, const struct job *job, unsigned way, struct error *error) {
    return job->kind == JOB_LINK ? trip_copy_both_ways(trip, job->m, error) : trip_run(trip, way, error);
}

static bool measure(struct trip *trip, const struct job *job, unsigned way, struct histogram *latencies,
                    struct error *error) {
    for (uint64_t warm_ns = clock_now_ns() + WARM_UP_NS; clock_now_ns() < warm_ns;)
        if (!run_once(trip, job, way, error))
            return false;
    uint64_t start_ns = clock_now_ns();
    uint64_t end_ns = start_ns + (uint64_t)(job->seconds * 1e9);
    while (latencies->count < SAMPLES_MIN || clock_now_ns() < end_ns) {
        uint64_t due_ns = clock_now_ns();
        if (job->rate > 0) {
            due_ns = start_ns + pace_moment_ns(latencies->count + 1, job->rate, job->kind == JOB_IRREGULAR);
            pace_wait_until(due_ns);
        }
        if (!run_once(trip, job, way, error))
            return false;
        histogram_add(latencies, clock_now_ns() - due_ns);
    }
    return true;
}

static bool run_job(struct trip *trip, const struct job *job, json_t *results, struct error *error) {
    static struct histogram latencies;
    bool is_link = job->kind == JOB_LINK;
    if (!is_link && job->m != trip->m && !trip_plan(trip, job->m, error))
        return false;
    json_t *result = json_pack("{ss sI sf s[]}", "job", job_names[job->kind], "m", (json_int_t)job->m, "rate",
                               job->rate, "ways_p50_us");
    json_array_append_new(results, result);
    double least_us = INFINITY;
    for (unsigned way = 0; way < (is_link ? 1 : WAYS); way++) {
        memset(&latencies, 0, sizeof latencies);
        if (!measure(trip, job, way, &latencies, error))
            return false;
        double us = histogram_quantile_us(&latencies, 0.5);
        json_array_append_new(json_object_get(result, "ways_p50_us"), json_real(us));
        if (us < least_us)
            json_object_update_new(result, histogram_to_json(&latencies));
        least_us = fmin(least_us, us);
    }
    return true;
}

static int refuse_usage(void) {
    (void)fputs("usage: cublas_peer NxK f16|f32 {trip|irregular|link}:M:SECONDS[:RATE]...\n", stderr);
    return 2;
}

int main(int argc, char **argv) {
    int count = argc - 3;
    if (count < 1 || count > JOBS_MAX)
        return refuse_usage();
    char *rest = NULL;
    uint32_t n = (uint32_t)strtoul(argv[1], &rest, 10);
    uint32_t k = (uint32_t)take_number(&rest, 'x');
    enum dtype dtype = strcmp(argv[2], "f32") == 0 ? DTYPE_F32 : DTYPE_F16;
    if (n == 0 || k == 0 || *rest != '\0' || strcmp(argv[2], dtype_name(dtype)) != 0)
        return refuse_usage();
    static struct job jobs[JOBS_MAX];
    uint32_t max_m = 0;
    for (int i = 0; i < count; i++) {
        if (!parse_job(argv[i + 3], &jobs[i]))
            return refuse_usage();
        max_m = jobs[i].m > max_m ? jobs[i].m : max_m;
    }

    struct trip trip;
    struct error error;
    json_t *results = json_array();
    bool ok = trip_open(&trip, n, k, dtype, max_m, &error);
    for (int i = 0; ok && i < count; i++)
        ok = run_job(&trip, &jobs[i], results, &error);
    if (ok)
        ok = json_dumpf(results, stdout, JSON_REAL_PRECISION(6)) == 0 && puts("") >= 0;
    else
        (void)fprintf(stderr, "cublas_peer: %s\n", error.message);
    json_decref(results);
    return ok ? 0 : 1;
}

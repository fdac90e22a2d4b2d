/* matmulctl bench: leads the clients through each run, and reports what they measured. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "clients/cli/bench/workers.h"
#include "clients/cli/print.h"
#include "proto/clock.h"

struct bench {
    struct settings settings;
    struct oracle oracles[ARG_LIST_MAX];
    struct workers workers;
    struct measurements total;
    json_t *runs;
};

/* The daemon's own counts, which take in the warm-up and any other client's traffic. */
struct counters {
    json_int_t rows, batches;
};

static bool read_counters(struct cli *cli, struct counters *counters) {
    const char *text = NULL;
    json_t *stats = cli_check(cli, mmd_stats(cli->client, &text)) ? cli_parse_reply(cli, text) : NULL;
    if (stats == NULL)
        return false;
    counters->rows = json_integer_value(json_object_get(stats, "rows"));
    counters->batches = json_integer_value(json_object_get(stats, "batches"));
    json_decref(stats);
    return true;
}

static void show_progress(const struct bench *bench, struct step step) {
    (void)fprintf(stderr, "\r\033[Krun %zu of %zu: ", step.run + 1, settings_run_count(&bench->settings));
    uint64_t now_ns = clock_now_ns();
    if (step.start_ns == 0 || now_ns <= step.start_ns) {
        (void)fputs("warming up", stderr);
        return;
    }
    uint64_t requests = 0;
    for (size_t i = 0; i < bench->workers.count; i++)
        requests +=
            atomic_load_explicit(&workers_measurements(&bench->workers, i)->progress, memory_order_relaxed);
    double seconds = (double)(now_ns - step.start_ns) / 1e9;
    (void)fprintf(stderr, "%.1f s, %" PRIu64 " requests, %.0f a second", seconds, requests,
                  (double)requests / seconds);
}

static bool run_step(struct cli *cli, struct bench *bench, struct step step) {
    bool on_terminal = isatty(STDERR_FILENO);
    bool ok = true;
    workers_start(&bench->workers, step);
    for (bool done = false; ok && !done; ok = workers_wait(cli, &bench->workers, &done))
        if (on_terminal)
            show_progress(bench, step);
    if (on_terminal)
        (void)fputs("\r\033[K", stderr);
    return ok;
}

static void add_up(struct bench *bench) {
    struct measurements *total = &bench->total;
    *total = (struct measurements){.began_ns = UINT64_MAX};
    for (size_t i = 0; i < bench->workers.count; i++) {
        const struct measurements *measured = workers_measurements(&bench->workers, i);
        histogram_merge(&total->latencies, &measured->latencies);
        total->rows += measured->rows;
        total->checked_rows += measured->checked_rows;
        total->unsent += measured->unsent;
        total->began_ns = measured->began_ns < total->began_ns ? measured->began_ns : total->began_ns;
        total->ended_ns = measured->ended_ns > total->ended_ns ? measured->ended_ns : total->ended_ns;
    }
}

static json_t *describe_run(const struct bench *bench, size_t run, struct counters change) {
    const struct measurements *total = &bench->total;
    double seconds = (double)(total->ended_ns - total->began_ns) / 1e9;
    json_t *heights = json_array();
    for (size_t i = 0; i < bench->settings.heights.count; i++)
        if (bench->settings.mix || i == run)
            json_array_append_new(heights, json_integer(bench->settings.heights.values[i]));
    json_t *result =
        json_pack("{so sf sf sf sI sI sI sf}", "heights", heights, "seconds", seconds, "requests_per_s",
                  (double)total->latencies.count / seconds, "rows_per_s", (double)total->rows / seconds,
                  "rows", (json_int_t)total->rows, "checked_rows", (json_int_t)total->checked_rows, "unsent",
                  (json_int_t)total->unsent, "mean_batch_rows",
                  change.batches > 0 ? (double)change.rows / (double)change.batches : 0);
    json_object_update_new(result, histogram_to_json(&total->latencies));
    return result;
}

static void print_heading(const struct bench *bench) {
    const struct settings *settings = &bench->settings;
    for (size_t i = 0; i < settings->matrices.count; i++) {
        const mmd_matrix *matrix = &bench->oracles[i].matrix;
        print_text(stdout, matrix->name, false);
        printf(" (%" PRIu64 "x%" PRIu64 " %s), ", matrix->n, matrix->k, DTYPE_CHOICES[matrix->dtype]);
    }
    printf("%s, %" PRId64 " client%s, depth %" PRId64 ", ", TRANSPORT_CHOICES[settings->transport],
           settings->clients, settings->clients == 1 ? "" : "s", settings->depth);
    if (settings->rate > 0)
        printf("%g requests a second\n", settings->rate);
    else
        puts("closed loop");
    printf("%7s %9s %9s %9s %9s %9s %11s %11s %10s %12s\n", "M", "p50 us", "p90 us", "p99 us", "p99.9 us",
           "max us", "requests/s", "rows/s", "rows/batch", "rows checked");
}

static double figure(const json_t *result, const char *key) {
    return json_number_value(json_object_get(result, key));
}

static void print_run(const struct bench *bench, size_t run, const json_t *result) {
    if (run == 0)
        print_heading(bench);
    if (bench->settings.mix)
        printf("%7s", "mixed");
    else
        printf("%7" PRId64, bench->settings.heights.values[run]);
    printf(" %9.1f %9.1f %9.1f %9.1f %9.1f %11.0f %11.0f %10.1f %12.0f\n", figure(result, "p50_us"),
           figure(result, "p90_us"), figure(result, "p99_us"), figure(result, "p999_us"),
           figure(result, "max_us"), figure(result, "requests_per_s"), figure(result, "rows_per_s"),
           figure(result, "mean_batch_rows"), figure(result, "checked_rows"));
    if (bench->total.unsent != 0)
        printf("        The rate was not reached: %" PRIu64 " requests were never sent.\n",
               bench->total.unsent);
    (void)fflush(stdout);
}

static bool make_run(struct cli *cli, struct bench *bench, size_t run) {
    struct counters before;
    struct counters after;
    if (!run_step(cli, bench, (struct step){run, 0}) || !read_counters(cli, &before))
        return false;
    uint64_t start_ns = clock_now_ns() + (uint64_t)(bench->settings.warm_up_s * 1e9);
    if (!run_step(cli, bench, (struct step){run, start_ns}) || !read_counters(cli, &after))
        return false;
    add_up(bench);
    if (bench->total.latencies.count == 0) /* interrupted before it began */
        return true;
    json_t *result =
        describe_run(bench, run, (struct counters){after.rows - before.rows, after.batches - before.batches});
    if (!cli->json)
        print_run(bench, run, result);
    json_array_append_new(bench->runs, result);
    return true;
}

static json_t *describe_bench(const struct bench *bench) {
    const struct settings *settings = &bench->settings;
    json_t *matrices = json_array();
    for (size_t i = 0; i < settings->matrices.count; i++)
        json_array_append_new(matrices, json_string(bench->oracles[i].matrix.name));
    return json_pack("{sb so ss sI sI sf sb sO}", "ok", true, "matrices", matrices, "transport",
                     TRANSPORT_CHOICES[settings->transport], "clients", (json_int_t)settings->clients,
                     "depth", (json_int_t)settings->depth, "rate", settings->rate, "interrupted",
                     workers_stopped(&bench->workers), "runs", bench->runs);
}

static bool run_bench(struct cli *cli, struct bench *bench) {
    const struct settings *settings = &bench->settings;
    if (!settings_parse(cli, &bench->settings) ||
        !cli_connect(cli, (mmd_options){.transport = MMD_TRANSPORT_PAYLOAD}))
        return false;
    for (size_t i = 0; i < settings->matrices.count; i++)
        if (!oracle_open(cli, &bench->oracles[i], settings, settings->matrices.values[i]))
            return false;
    if (!workers_open(cli, &bench->workers, settings, bench->oracles))
        return false;
    for (size_t run = 0; run < settings_run_count(settings) && !workers_stopped(&bench->workers); run++)
        if (!make_run(cli, bench, run))
            return false;
    return !cli->json || print_reply(cli, describe_bench(bench));
}

bool command_bench(struct cli *cli) {
    struct bench *bench = calloc(1, sizeof *bench);
    if (bench == NULL)
        return cli_fail(cli, FAILURE_SYSTEM, "no memory for the bench");
    bench->runs = json_array();
    bool ok = run_bench(cli, bench);
    workers_close(&bench->workers);
    for (size_t i = 0; i < COUNT_OF(bench->oracles); i++)
        oracle_close(&bench->oracles[i]);
    json_decref(bench->runs);
    free(bench);
    return ok;
}

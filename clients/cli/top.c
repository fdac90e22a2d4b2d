/* matmulctl top: the traffic of each matrix and table, from the change in the daemon's counters. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "clients/cli/args.h"
#include "clients/cli/print.h"
#include "proto/clock.h"

enum { HEADING_LINES = 4 };

static const double MIB = 1 << 20;

enum column { REQUESTS, ROWS, ERRORS, LATENCY, WAIT, BATCH, QUEUED, MEMORY, COLUMN_COUNT };

static const struct {
    const char *key, *title;
    double unit;
    int decimals;
} COLUMNS[COLUMN_COUNT] = {
    [REQUESTS] = {"requests_per_s", "REQ/S", 1, 0}, [ROWS] = {"rows_per_s", "ROWS/S", 1, 0},
    [ERRORS] = {"errors_per_s", "ERR/S", 1, 1},     [LATENCY] = {"mean_us", "MEAN_US", 1, 0},
    [WAIT] = {"mean_wait_us", "WAIT_US", 1, 0},     [BATCH] = {"mean_batch_rows", "BATCH", 1, 1},
    [QUEUED] = {"queued_rows", "QUEUED", 1, 0},     [MEMORY] = {"bytes", "MIB", 1 << 20, 1},
};

struct sample {
    json_t *stats;
    json_t *by_name; /* an object, where the reply has a list */
    uint64_t at_ns;
};

struct top_row {
    const char *name, *kind;
    double values[COLUMN_COUNT]; /* NaN for the mean of nothing */
};

static double number(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static const char *text(const json_t *object, const char *key) {
    const char *value = json_string_value(json_object_get(object, key));
    return value != NULL ? value : "";
}

static json_t *ask(struct cli *cli, mmd_status (*op)(mmd_client *, const char **)) {
    const char *reply = NULL;
    return cli_check(cli, op(cli->client, &reply)) ? cli_parse_reply(cli, reply) : NULL;
}

static bool take_sample(struct cli *cli, struct sample *sample) {
    sample->stats = ask(cli, mmd_stats);
    sample->at_ns = clock_now_ns();
    sample->by_name = json_object();
    json_t *list = json_object_get(sample->stats, "by_name");
    for (size_t i = 0; i < json_array_size(list); i++)
        json_object_set(sample->by_name, text(json_array_get(list, i), "name"), json_array_get(list, i));
    return sample->stats != NULL &&
           (list != NULL || cli_fail(cli, FAILURE_SYSTEM, "top needs a daemon of release 0.2.0 or later"));
}

static void free_sample(struct sample *sample) {
    json_decref(sample->stats);
    json_decref(sample->by_name);
}

/* A table's entry says what it takes. */
static double memory_bytes(const json_t *entry) {
    if (json_object_get(entry, "device_bytes") != NULL)
        return number(entry, "device_bytes");
    const json_t *shape = json_object_get(entry, "shape");
    double count = json_number_value(json_array_get(shape, 0)) * json_number_value(json_array_get(shape, 1));
    return count * (strcmp(text(entry, "dtype"), "f32") == 0 ? 4 : 2);
}

static double change(const json_t *const counters[2], const char *key) {
    return number(counters[1], key) - number(counters[0], key);
}

static double mean(double sum, double count) {
    return count > 0 ? sum / count : NAN;
}

static struct top_row measure(const json_t *entry, const char *kind, const struct sample *before,
                              const struct sample *now) {
    const char *name = text(entry, "name");
    const json_t *const counters[2] = {json_object_get(before->by_name, name),
                                       json_object_get(now->by_name, name)};
    double seconds = (double)(now->at_ns - before->at_ns) / 1e9;
    double request_us = change(counters, "request_ns") / 1000;
    double wait_us = fmax(0, request_us - change(counters, "compute_ns") / 1000);
    return (struct top_row){name,
                            kind,
                            {
                                [REQUESTS] = change(counters, "requests") / seconds,
                                [ROWS] = change(counters, "rows") / seconds,
                                [ERRORS] = change(counters, "errors") / seconds,
                                [LATENCY] = mean(request_us, change(counters, "succeeded")),
                                [WAIT] = mean(wait_us, change(counters, "succeeded")),
                                [BATCH] = mean(change(counters, "rows"), change(counters, "batches")),
                                [QUEUED] = number(counters[1], "queued_rows"),
                                [MEMORY] = memory_bytes(entry),
                            }};
}

static int busiest_first(const void *left, const void *right) {
    const struct top_row *a = left, *b = right;
    if (a->values[REQUESTS] != b->values[REQUESTS])
        return a->values[REQUESTS] > b->values[REQUESTS] ? -1 : 1;
    return strcmp(a->name, b->name);
}

static void print_as_json(const json_t *stats, const struct top_row *rows, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        json_t *row = json_pack("{ss ss}", "name", rows[i].name, "kind", rows[i].kind);
        for (enum column column = 0; column < COLUMN_COUNT; column++) {
            double value = rows[i].values[column];
            json_object_set_new(row, COLUMNS[column].key,
                                column >= QUEUED ? json_integer((json_int_t)value)
                                : isnan(value)   ? json_null()
                                                 : json_real(value));
        }
        json_array_append_new(list, row);
    }
    json_t *report = json_pack("{sb so}", "ok", true, "by_name", list);
    static const char *const gauges[] = {"connections", "memory_bytes", "region_bytes",
                                         "device_memory_bytes"};
    for (size_t i = 0; i < COUNT_OF(gauges); i++)
        json_object_set(report, gauges[i], json_object_get(stats, gauges[i]));
    print_json(report);
    json_decref(report);
}

/* A terminal is drawn anew, with as many rows as fit. Names come last, as they have any width. */
static void print_as_table(const json_t *info, const json_t *stats, const struct top_row *rows,
                           size_t count) {
    struct winsize screen = {0};
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) == 0)
        (void)fputs("\x1b[H\x1b[J", stdout);
    if (screen.ws_row > HEADING_LINES && count > (size_t)screen.ws_row - HEADING_LINES)
        count = (size_t)screen.ws_row - HEADING_LINES;
    print_text(stdout, text(info, "device"), false);
    printf(": %.0f MiB used; requests hold %.0f MiB, %.0f shared; %.0f connections\n",
           number(stats, "device_memory_bytes") / MIB, number(stats, "memory_bytes") / MIB,
           number(stats, "region_bytes") / MIB, number(stats, "connections"));
    for (enum column column = 0; column < COLUMN_COUNT; column++)
        printf("%7s ", COLUMNS[column].title);
    puts("KIND   NAME");
    for (size_t i = 0; i < count; i++) {
        for (enum column column = 0; column < COLUMN_COUNT; column++) {
            if (isnan(rows[i].values[column]))
                printf("%7s ", "-");
            else
                printf("%7.*f ", COLUMNS[column].decimals, rows[i].values[column] / COLUMNS[column].unit);
        }
        printf("%-6s ", rows[i].kind);
        print_text(stdout, rows[i].name, false);
        putchar('\n');
    }
    putchar('\n');
}

static bool report(struct cli *cli, const struct sample *before, const struct sample *now) {
    json_t *info = ask(cli, mmd_info);
    json_t *listed = info != NULL ? ask(cli, mmd_tables) : NULL;
    if (listed == NULL) {
        json_decref(info);
        return false;
    }
    const json_t *matrices = json_object_get(info, "matrices"), *tables = json_object_get(listed, "tables");
    struct top_row *rows = calloc(json_array_size(matrices) + json_array_size(tables) + 1, sizeof *rows);
    bool ok = rows != NULL;
    if (ok) {
        size_t count = 0;
        for (size_t i = 0; i < json_array_size(matrices); i++)
            rows[count++] = measure(json_array_get(matrices, i), "matrix", before, now);
        for (size_t i = 0; i < json_array_size(tables); i++)
            rows[count++] = measure(json_array_get(tables, i), "table", before, now);
        qsort(rows, count, sizeof *rows, busiest_first);
        if (cli->json)
            print_as_json(now->stats, rows, count);
        else
            print_as_table(info, now->stats, rows, count);
    }
    free(rows);
    json_decref(listed);
    json_decref(info);
    return ok || cli_fail(cli, FAILURE_SYSTEM, "out of memory");
}

bool command_top(struct cli *cli) {
    double interval_s = 1;
    int64_t count = 0;
    const struct arg args[] = {
        {"interval", "SECONDS", "the time that each report covers", .real = &interval_s, .min = 0.01,
         .max = 86400},
        {"count", "COUNT", "end after this many reports; 0 is never", .integer = &count, .max = 1e15},
    };
    struct sample before = {0};
    bool ok = args_parse(cli, args, COUNT_OF(args)) &&
              cli_connect(cli, (mmd_options){.transport = MMD_TRANSPORT_PAYLOAD}) &&
              take_sample(cli, &before);
    for (int64_t made = 0; ok && (count == 0 || made < count) && fflush(stdout) == 0; made++) {
        nanosleep(&(struct timespec){(time_t)interval_s, (long)(fmod(interval_s, 1) * 1e9)}, NULL);
        struct sample now = {0};
        ok = take_sample(cli, &now) && report(cli, &before, &now);
        free_sample(&before);
        before = now;
    }
    free_sample(&before);
    return ok;
}

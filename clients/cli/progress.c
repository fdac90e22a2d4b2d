#include "clients/cli/progress.h"

#include <pthread.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>

#include "clients/cli/print.h"

enum { PERIOD_NS = 250000000, SECOND_NS = 1000000000 };

static const char CLEAR_LINE[] = "\r\033[K";

/* The command's own connection is busy, so a thread asks on another. */
static struct {
    struct cli cli;
    pthread_t thread;
    sem_t stop;
    bool is_running;
} watcher;

static void show(struct cli *cli) {
    int ready = 0;
    const char *text = NULL;
    if (!cli_connect(cli, (mmd_options){.transport = MMD_TRANSPORT_PAYLOAD}) ||
        mmd_health(cli->client, &ready, &text) != MMD_OK)
        return;
    json_t *reply = json_loads(text, 0, NULL);
    const char *matrix = NULL;
    const char *reason = NULL;
    json_int_t index = 0;
    json_int_t count = 0;
    json_int_t done_bytes = 0;
    json_int_t total_bytes = 0;
    if (json_unpack(reply, "{s{ss sI sI sI sI}}", "loading", "matrix", &matrix, "index", &index, "count",
                    &count, "done_bytes", &done_bytes, "total_bytes", &total_bytes) == 0) {
        (void)fprintf(stderr, "%sloading ", CLEAR_LINE);
        print_text(stderr, matrix, false);
        (void)fprintf(stderr, " (%lld of %lld): %lld of %lld MiB", index, count, done_bytes >> 20,
                      total_bytes >> 20);
    } else if (json_unpack(reply, "{ss}", "reason", &reason) == 0) { /* such as a table's rows so far */
        (void)fputs(CLEAR_LINE, stderr);
        print_text(stderr, reason, false);
    }
    json_decref(reply);
}

static bool is_stopped_within_a_period(void) {
    struct timespec due;
    (void)clock_gettime(CLOCK_MONOTONIC, &due);
    due.tv_sec += (due.tv_nsec + PERIOD_NS) / SECOND_NS;
    due.tv_nsec = (due.tv_nsec + PERIOD_NS) % SECOND_NS;
    return sem_clockwait(&watcher.stop, CLOCK_MONOTONIC, &due) == 0;
}

static void *watch(void *cli) {
    while (!is_stopped_within_a_period())
        show(cli);
    return NULL;
}

void progress_start(const struct cli *cli) {
    watcher.cli = (struct cli){.socket = cli->socket, .timeout_s = 1};
    watcher.is_running = isatty(STDERR_FILENO) && sem_init(&watcher.stop, 0, 0) == 0 &&
                         pthread_create(&watcher.thread, NULL, watch, &watcher.cli) == 0;
}

void progress_stop(void) {
    if (!watcher.is_running)
        return;
    (void)sem_post(&watcher.stop);
    (void)pthread_join(watcher.thread, NULL);
    mmd_close(watcher.cli.client);
    (void)fputs(CLEAR_LINE, stderr);
    watcher.is_running = false;
}

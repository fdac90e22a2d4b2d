/* The bench's client processes. The parent gives all of them the same step and waits for all to finish it;
 * their measurements and failures come back through shared memory. SIGINT ends the current run early. */
#ifndef CLIENTS_CLI_BENCH_WORKERS_H
#define CLIENTS_CLI_BENCH_WORKERS_H

#include <sys/types.h>

#include "clients/cli/bench/traffic.h"

struct workers {
    size_t count;
    pid_t pids[CLIENTS_MAX];
    int sockets[CLIENTS_MAX];
    size_t finished; /* the first so many are done with the step */
    size_t shared_bytes;
    struct shared_state *shared;
};

struct step {
    size_t run;
    uint64_t start_ns; /* 0 to prepare the run */
};

/* Zero `workers` first, and close it whether or not this succeeds. */
MUST_CHECK bool workers_open(struct cli *cli, struct workers *workers, const struct settings *settings,
                             struct oracle *oracles);
void workers_close(struct workers *workers);

void workers_start(struct workers *workers, struct step step);

/* Waits a moment for the step to be carried out. False if a client failed. */
MUST_CHECK bool workers_wait(struct cli *cli, struct workers *workers, bool *done);

const struct measurements *workers_measurements(const struct workers *workers, size_t client);
bool workers_stopped(const struct workers *workers);

#endif

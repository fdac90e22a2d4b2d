/* The bench's client processes. The parent gives all of them the same order and waits for all to finish it;
 * their tallies and failures come back through shared memory. SIGINT ends the current run early. */
#ifndef CLIENTS_CLI_BENCH_CREW_H
#define CLIENTS_CLI_BENCH_CREW_H

#include <sys/types.h>

#include "clients/cli/bench/load.h"

struct crew {
    size_t count;
    pid_t pids[CLIENTS_MAX];
    int sockets[CLIENTS_MAX];
    size_t finished; /* the first so many are done with the order */
    size_t board_bytes;
    struct board *board;
};

struct order {
    size_t run;
    uint64_t start_ns; /* 0 to prepare the run */
};

/* Zero `crew` first, and close it whether or not this succeeds. */
MUST_CHECK bool crew_open(struct cli *cli, struct crew *crew, const struct settings *settings,
                          struct oracle *oracles);
void crew_close(struct crew *crew);

void crew_order(struct crew *crew, struct order order);

/* Waits a moment for the order to be carried out. False if a client failed. */
MUST_CHECK bool crew_wait(struct cli *cli, struct crew *crew, bool *done);

const struct tally *crew_tally(const struct crew *crew, size_t client);
bool crew_stopped(const struct crew *crew);

#endif

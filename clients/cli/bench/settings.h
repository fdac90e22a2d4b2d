/* What `matmulctl bench` was asked to do. A bench is a series of runs: one for each height, or with --mix
 * a single one that takes the heights in turn. Every run takes the matrices in turn. */
#ifndef CLIENTS_CLI_BENCH_SETTINGS_H
#define CLIENTS_CLI_BENCH_SETTINGS_H

#include "clients/cli/args.h"

enum { CLIENTS_MAX = 1024, SPIN_NOT_GIVEN = -2, NO_RANDOM_SEED = -1 };

struct settings {
    struct text_list matrices; /* a NULL name is the daemon's default */
    struct number_list heights;
    bool mix, irregular;
    uint32_t transport, reduce, dtype, out_dtype;
    int64_t top_k, clients, depth, spin_us, random_seed;
    int64_t requests; /* for each client; 0 to run by the clock */
    double seconds, warm_up_s;
    double rate; /* of all clients together; 0 for a closed loop */
};

MUST_CHECK bool settings_parse(struct cli *cli, struct settings *settings);

/* The library's options for a client of this bench. */
mmd_options settings_client_options(const struct settings *settings);

size_t settings_run_count(const struct settings *settings);

/* A run's requests go through a cycle of this many pairs of height and matrix. */
size_t settings_cycle_length(const struct settings *settings);
uint64_t settings_height(const struct settings *settings, size_t run, size_t request);
size_t settings_matrix(const struct settings *settings, size_t request);

#endif

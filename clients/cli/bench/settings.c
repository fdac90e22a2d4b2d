#include "clients/cli/bench/settings.h"

#include "proto/product.h"

enum { HEIGHT_MAX = 1 << 24, SECONDS_MAX = 7 * 24 * 3600 };

bool settings_parse(struct cli *cli, struct settings *settings) {
    *settings = (struct settings){.heights = {1, {1}},
                                  .transport = MMD_TRANSPORT_RING,
                                  .clients = 1,
                                  .depth = 1,
                                  .spin_us = SPIN_NOT_GIVEN,
                                  .random_seed = NO_RANDOM_SEED,
                                  .seconds = 1,
                                  .warm_up_s = 0.05};
    const struct arg args[] = {
        {"matrix", "NAME", "the matrix; repeat it for several, which take turns", 'm',
         .texts = &settings->matrices},
        {"heights", "M,...", "rows in a request, with one run for each (1)", .numbers = &settings->heights,
         .min = 1, .max = HEIGHT_MAX},
        {"mix", NULL, "make one run, in which the heights take turns", .on = &settings->mix},
        {"transport", NULL, "how the rows travel (ring)", .choice = &settings->transport,
         .choices = TRANSPORT_CHOICES},
        {"clients", "COUNT", "client processes (1)", .integer = &settings->clients, .min = 1,
         .max = CLIENTS_MAX},
        {"depth", "COUNT", "requests that each client keeps outstanding (1)", .integer = &settings->depth,
         .min = 1, .max = MMD_DEPTH_MAX},
        {"rate", "PER_SECOND", "send at this total rate, and time from the intended send; 0 is closed loop",
         .real = &settings->rate, .max = 1e8},
        {"irregular", NULL, "send each request at a random time within its period",
         .on = &settings->irregular},
        {"seconds", "SECONDS", "the length of each run (1)", .real = &settings->seconds, .min = 0.001,
         .max = SECONDS_MAX},
        {"requests", "COUNT", "instead, end a run after this many from each client",
         .integer = &settings->requests, .min = 1, .max = 1e12},
        {"warm-up", "SECONDS", "untimed traffic before each run (0.05)", .real = &settings->warm_up_s,
         .max = SECONDS_MAX},
        {"spin-us", "US", "how long a client spins for a reply before it sleeps; 0 never, -1 always (10000)",
         .integer = &settings->spin_us, .min = -1, .max = 1e9},
        {"top-k", "K", "ask for the K largest values of each row", .integer = &settings->top_k, .min = 1,
         .max = TOP_K_MAX},
        {"reduce", NULL, "ask for one value for each row", .choice = &settings->reduce,
         .choices = REDUCE_CHOICES},
        {"dtype", NULL, "the rows' type; by default the matrix's", .choice = &settings->dtype,
         .choices = DTYPE_CHOICES},
        {"out-dtype", NULL, "the result's type; by default the rows'", .choice = &settings->out_dtype,
         .choices = DTYPE_CHOICES},
        {"random-seed", "SEED", "the matrix is a plain random:NxK:SEED (or 0): check against float64 too",
         .integer = &settings->random_seed, .max = 0x1p53},
    };
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    if (settings->matrices.count == 0)
        settings->matrices.count = 1;
    if (settings->rate > 0 && settings->rate < 1e-3)
        return cli_fail(cli, FAILURE_USAGE, "--rate takes 0, or at least 0.001; got %g", settings->rate);
    if (settings->random_seed != NO_RANDOM_SEED && settings->reduce != MMD_REDUCE_NONE)
        return cli_fail(cli, FAILURE_USAGE,
                        "--random-seed checks single values, so it cannot go with --reduce");
    return true;
}

mmd_options settings_client_options(const struct settings *settings) {
    mmd_options options = {.transport = settings->transport, .depth = (uint32_t)settings->depth};
    if (settings->spin_us != SPIN_NOT_GIVEN)
        options.spin_us = settings->spin_us == 0 ? MMD_SPIN_NEVER : settings->spin_us;
    return options;
}

size_t settings_run_count(const struct settings *settings) {
    return settings->mix ? 1 : settings->heights.count;
}

size_t settings_cycle_length(const struct settings *settings) {
    return settings->matrices.count * (settings->mix ? settings->heights.count : 1);
}

uint64_t settings_height(const struct settings *settings, size_t run, size_t request) {
    size_t index = settings->mix ? request / settings->matrices.count % settings->heights.count : run;
    return (uint64_t)settings->heights.values[index];
}

size_t settings_matrix(const struct settings *settings, size_t request) {
    return request % settings->matrices.count;
}

/* One bench client's traffic: sends the slots in turn, in a closed loop or on a schedule, and times them. */
#ifndef CLIENTS_CLI_BENCH_TRAFFIC_H
#define CLIENTS_CLI_BENCH_TRAFFIC_H

#include <stdatomic.h>

#include "clients/cli/bench/slots.h"
#include "clients/cli/histogram.h"

/* What a client measured in one run. Another process may read `progress` meanwhile. */
struct measurements {
    atomic_uint_fast64_t progress; /* timed requests so far */
    uint64_t rows, checked_rows;
    uint64_t unsent; /* due in the run, but given up on because the client fell too far behind */
    uint64_t began_ns, ended_ns;
    struct histogram latencies;
};

struct traffic {
    struct slots slots;
    size_t client;           /* its number, which staggers its schedule */
    const atomic_bool *stop; /* ends a run early */
    struct measurements *measured;
    size_t next_sent, next_collected; /* slots */
};

/* Fills the slots for a run, and sends each once. */
MUST_CHECK bool traffic_prepare(struct cli *cli, struct traffic *traffic, size_t run);

/* Warms up until `start_ns`, and then makes the timed run. */
MUST_CHECK bool traffic_run(struct cli *cli, struct traffic *traffic, uint64_t start_ns);

#endif

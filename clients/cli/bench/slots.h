/* One bench client's requests and their memory. Each slot is a request that is sent again and again, with
 * some of its rows replaced in between; the results of those rows, and of one more, are checked each time. */
#ifndef CLIENTS_CLI_BENCH_SLOTS_H
#define CLIENTS_CLI_BENCH_SLOTS_H

#include "clients/cli/bench/oracle.h"

enum { SLOT_CHANGED_ROWS = 4 };

struct slot {
    mmd_request request;
    struct oracle *oracle;
    char *a;
    uint8_t *sample; /* for each row, which of the oracle's it holds */
    uint64_t changed[SLOT_CHANGED_ROWS];
    bool checked_whole;
    uint64_t sent_ns;
};

struct slots {
    const struct settings *settings;
    struct oracle *oracles;
    struct slot *slot;
    size_t count;
    char *memory; /* enough for any run */
    mmd_buffer *buffer;
    uint8_t *sample;
    uint64_t random;
    uint64_t checked_rows;
};

/* Close them whether or not this succeeds. */
MUST_CHECK bool slots_open(struct cli *cli, struct slots *slots, const struct settings *settings,
                           struct oracle *oracles);
void slots_close(struct slots *slots);

/* Lays out and fills the slots of one run. There are at least as many as the depth. */
void slots_prepare(struct slots *slots, size_t run);

/* Checks a slot's result, all of it the first time, and changes the slot's rows for its next request. */
MUST_CHECK bool slots_check_and_change(struct cli *cli, struct slots *slots, struct slot *slot,
                                       const mmd_result *result);

#endif

/* Knows what a matrix must answer. It holds a sample of random rows and the fingerprint of each one's result
 * when multiplied alone; by the same-bits promise, that row must get those bits in any request.
 * When a reply names another version, the first result of each row under that version sets the standard. */
#ifndef CLIENTS_CLI_BENCH_ORACLE_H
#define CLIENTS_CLI_BENCH_ORACLE_H

#include "clients/cli/bench/settings.h"

enum { ORACLE_ROWS = 32, ORACLE_VERSIONS = 8 };

struct oracle {
    mmd_matrix matrix;
    mmd_request request;            /* complete but for `m` and the memory */
    size_t row_bytes, result_bytes; /* of one row */
    char *rows;
    size_t versions_seen;
    struct answers {
        uint64_t version;
        uint64_t fingerprints[ORACLE_ROWS]; /* 0 until seen */
    } answers[ORACLE_VERSIONS];
};

/* Multiplies the sample rows, one row at a time, on `cli->client`. Close it whether or not this succeeds. */
MUST_CHECK bool oracle_open(struct cli *cli, struct oracle *oracle, const struct settings *settings,
                            const char *name);
void oracle_close(struct oracle *oracle);

/* Whether row `row` of the result at `c` is what sample row `sample` must get. */
MUST_CHECK bool oracle_agrees(struct oracle *oracle, const mmd_result *result, const void *c, uint64_t row,
                              unsigned sample);

#endif

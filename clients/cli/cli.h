/* What all of matmulctl's commands share: the common options, the connection and the way to fail.
 * A command returns false after cli_fail, and main reports the failure. One thread. */
#ifndef CLIENTS_CLI_CLI_H
#define CLIENTS_CLI_CLI_H

#include <jansson.h>
#include <stdbool.h>

#include "clients/c/matmuld.h"
#include "proto/status.h"

/* Each kind has its exit status and its error code in JSON. */
enum failure_kind { FAILURE_NONE, FAILURE_CALL, FAILURE_FILE, FAILURE_SYSTEM, FAILURE_USAGE, FAILURE_WRONG };

/* Holds no pointers, so that a child process can hand one to its parent. */
struct failure {
    enum failure_kind kind;
    mmd_status status; /* with FAILURE_CALL */
    char message[ERROR_MESSAGE_BYTES];
};

struct cli;

struct command {
    const char *name, *operands, *summary;
    int operand_count;
    bool (*run)(struct cli *cli);
};

struct cli {
    const struct command *command;
    int argc; /* from the command's name on; after args_parse, the operands alone */
    char **argv;
    const char *socket;
    double timeout_s; /* 0 for none */
    bool json;
    bool printed_json;  /* so a failure adds no second object */
    mmd_client *client; /* main closes it */
    struct failure failure;
};

/* Returns false. */
PRINTF_LIKE(3) bool cli_fail(struct cli *cli, enum failure_kind kind, const char *format, ...);

/* True for MMD_OK; anything else becomes the failure, with the library's message. */
MUST_CHECK bool cli_check(struct cli *cli, mmd_status status);

/* Replaces `cli->client`. `options` needs no size, socket or timeout. */
MUST_CHECK bool cli_connect(struct cli *cli, mmd_options options);

/* The timeout as the library's `wait_us`. */
int64_t cli_wait_us(const struct cli *cli);

/* The named matrix's entry in `info`, which the caller releases; an empty object if it has none. NULL on
 * failure. */
json_t *cli_matrix_entry(struct cli *cli, const char *name);

/* Parses a reply's text. NULL on failure. */
json_t *cli_parse_reply(struct cli *cli, const char *text);

bool command_info(struct cli *cli);
bool command_health(struct cli *cli);
bool command_stats(struct cli *cli);
bool command_top(struct cli *cli);
bool command_reload(struct cli *cli);
bool command_gemm(struct cli *cli);
bool command_put(struct cli *cli);
bool command_revert(struct cli *cli);
bool command_inspect(struct cli *cli);
bool command_bench(struct cli *cli);

#endif

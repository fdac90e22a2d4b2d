/* matmulctl: picks the command, runs it, and turns its failure into a message and an exit status. */
#include <errno.h>
#include <string.h>

#include "clients/cli/args.h"
#include "clients/cli/print.h"
#include "clients/cli/table/table.h"

enum { TIMEOUT_NOT_GIVEN = -1, QUESTION_TIMEOUT_S = 10 };

static const struct {
    struct command command;
    double timeout_s;
} COMMANDS[] = {
    {{"info", "", "Show the device, the limits and the matrices", 0, command_info}, QUESTION_TIMEOUT_S},
    {{"health", "", "Show the status; exit 0 only if the daemon is ready", 0, command_health},
     QUESTION_TIMEOUT_S},
    {{"stats", "", "Show the counters since start", 0, command_stats}, QUESTION_TIMEOUT_S},
    {{"top", "", "Watch the traffic and memory of each matrix and table", 0, command_top},
     QUESTION_TIMEOUT_S},
    {{"gemm", " A.npy", "Multiply the rows of a file by a matrix", 1, command_gemm}, 0},
    {{"reload", "", "Have the daemon reread its config, and wait for the outcome", 0, command_reload}, 0},
    {{"put", " B.npy", "Replace a writable matrix", 1, command_put}, 0},
    {{"revert", "", "Discard a put, and serve the configured weights again", 0, command_revert}, 0},
    {{"inspect", " FILE", "List a weight file's tensors, and print a config for one", 1, command_inspect}, 0},
    {{"bench", "", "Measure latency and throughput, checking the results", 0, command_bench}, 0},
    {{"tables", "", "List the tables", 0, command_tables}, QUESTION_TIMEOUT_S},
    {{"create-table", " TABLE", "Create a table", 1, command_create_table}, 0},
    {{"drop-table", " TABLE", "Remove a table and its rows", 1, command_drop_table}, 0},
    {{"upsert", " TABLE ROW", "Add or change a row, given as JSON", 2, command_upsert}, 0},
    {{"delete", " TABLE ID,...", "Remove rows", 2, command_delete}, 0},
    {{"get", " TABLE ID,...", "Print rows as JSON lines", 2, command_get}, 0},
    {{"search", " TABLE QUERIES", "Find the best rows for a JSON vector or an .npy file", 2, command_search},
     0},
    {{"import", " TABLE FILE", "Add rows from JSON lines, .npy or safetensors, all or none", 2,
      command_import},
     0},
    {{"export", " TABLE FILE", "Write a table's rows as JSON lines, .npy or safetensors", 2, command_export},
     0},
    {{"backup", " TABLE FILE", "Save a snapshot of a table", 2, command_backup}, 0},
    {{"restore", " TABLE FILE", "Bring a table back from a backup", 2, command_restore}, 0},
};

static const struct {
    int exit_status;
    const char *code;
} FAILURES[] = {
    [FAILURE_NONE] = {0, NULL},       [FAILURE_CALL] = {1, NULL},     [FAILURE_FILE] = {1, "file"},
    [FAILURE_SYSTEM] = {1, "system"}, [FAILURE_USAGE] = {2, "usage"}, [FAILURE_WRONG] = {3, "wrong_result"},
};

static void print_help(struct cli *cli) {
    puts("usage: matmulctl COMMAND [OPTION]...\n       matmulctl --version\n\nCommands (each has its own "
         "--help):");
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        printf("  %-12s %s\n", COMMANDS[i].command.name, COMMANDS[i].command.summary);
    puts("\nOptions of every command:");
    args_print_common_help(cli);
}

static bool run_command(struct cli *cli) {
    if (cli->argc == 2 && strcmp(cli->argv[1], "--version") == 0)
        return printf("matmulctl %s\n", mmd_release()) > 0;
    bool asks_for_help = false;
    if (!args_parse_leading(cli, &asks_for_help))
        return false;
    if (asks_for_help || (cli->argc > 0 && strcmp(cli->argv[0], "help") == 0)) {
        print_help(cli);
        return true;
    }
    if (cli->argc == 0)
        return cli_fail(cli, FAILURE_USAGE, "wanted a command; matmulctl --help lists them");
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++) {
        if (strcmp(cli->argv[0], COMMANDS[i].command.name) != 0)
            continue;
        cli->command = &COMMANDS[i].command;
        if (cli->timeout_s == TIMEOUT_NOT_GIVEN)
            cli->timeout_s = COMMANDS[i].timeout_s;
        return cli->command->run(cli);
    }
    return cli_fail(cli, FAILURE_USAGE, "there is no command \"%s\"; matmulctl --help lists them",
                    cli->argv[0]);
}

static void report_failure(const struct cli *cli) {
    const struct failure *failure = &cli->failure;
    bool from_call = failure->kind == FAILURE_CALL;
    (void)fputs("matmulctl: ", stderr);
    print_text(stderr, failure->message, true);
    (void)fputc('\n', stderr);
    if (!cli->json || cli->printed_json)
        return;
    const char *code = from_call ? mmd_status_name(failure->status) : FAILURES[failure->kind].code;
    json_t *report = json_pack("{sb s{ss so sb}}", "ok", false, "error", "code", code, "message",
                               print_json_string(failure->message), "retry",
                               from_call && mmd_status_retry(failure->status));
    print_json(report);
    json_decref(report);
}

int main(int argc, char **argv) {
    struct cli cli = {.argc = argc, .argv = argv, .timeout_s = TIMEOUT_NOT_GIVEN};
    if (run_command(&cli) && (fflush(stdout) != 0 || ferror(stdout)))
        cli_fail(&cli, FAILURE_FILE, "cannot write to standard output: %s", strerror(errno));
    mmd_close(cli.client);
    if (cli.failure.kind != FAILURE_NONE)
        report_failure(&cli);
    return FAILURES[cli.failure.kind].exit_status;
}

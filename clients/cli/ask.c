/* The commands that send one op and print its reply: info, stats, reload and health. */
#include <unistd.h>

#include "clients/cli/args.h"
#include "clients/cli/print.h"
#include "clients/cli/progress.h"
#include "proto/clock.h"

enum { HEALTH_RETRY_US = 20000 };

/* These need no shared memory, so they work on a daemon that has none left. */
static const mmd_options SOCKET_ONLY = {.transport = MMD_TRANSPORT_PAYLOAD};

static bool ask(struct cli *cli, mmd_status (*op)(mmd_client *, const char **)) {
    const char *text = NULL;
    return args_parse(cli, NULL, 0) && cli_connect(cli, SOCKET_ONLY) &&
           cli_check(cli, op(cli->client, &text)) && print_reply(cli, cli_parse_reply(cli, text));
}

bool command_info(struct cli *cli) {
    return ask(cli, mmd_info);
}

bool command_stats(struct cli *cli) {
    return ask(cli, mmd_stats);
}

bool command_reload(struct cli *cli) {
    const char *text = NULL;
    if (!args_parse(cli, NULL, 0) || !cli_connect(cli, SOCKET_ONLY))
        return false;
    progress_start(cli);
    mmd_status status = mmd_reload(cli->client, &text);
    progress_stop();
    return cli_check(cli, status) && print_reply(cli, cli_parse_reply(cli, text));
}

static bool ask_health(struct cli *cli, int *ready, const char **text) {
    cli->failure.kind = FAILURE_NONE;
    return cli_connect(cli, SOCKET_ONLY) && cli_check(cli, mmd_health(cli->client, ready, text));
}

bool command_health(struct cli *cli) {
    double wait_s = 0;
    const struct arg args[] = {
        {"wait", "SECONDS", "keep asking this long for a daemon that is ready", .real = &wait_s, .max = 1e9},
    };
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    uint64_t end_ns = clock_now_ns() + (uint64_t)(wait_s * 1e9);
    int ready = 0;
    const char *text = NULL;
    progress_start(cli);
    while (!(ask_health(cli, &ready, &text) && ready) && clock_now_ns() < end_ns)
        usleep(HEALTH_RETRY_US);
    progress_stop();
    if (cli->failure.kind != FAILURE_NONE || !print_reply(cli, cli_parse_reply(cli, text)))
        return false;
    cli->failure.status = MMD_UNAVAILABLE;
    return ready || cli_fail(cli, FAILURE_CALL, "the daemon is not ready");
}

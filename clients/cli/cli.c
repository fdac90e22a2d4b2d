#include "clients/cli/cli.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>

bool cli_fail(struct cli *cli, enum failure_kind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(cli->failure.message, sizeof cli->failure.message, format, arguments);
    va_end(arguments);
    cli->failure.kind = kind;
    return false;
}

bool cli_check(struct cli *cli, mmd_status status) {
    if (status == MMD_OK)
        return true;
    cli->failure.status = status;
    const char *consequence = strchr(mmd_last_error(), ';');
    if (status == MMD_PENDING)
        return cli_fail(cli, FAILURE_CALL, "the daemon did not answer within %g s (--timeout allows more)%s",
                        cli->timeout_s, consequence != NULL ? consequence : "");
    return cli_fail(cli, FAILURE_CALL, "%s", mmd_last_error());
}

int64_t cli_wait_us(const struct cli *cli) {
    return cli->timeout_s > 0 ? (int64_t)ceil(cli->timeout_s * 1e6) : MMD_FOREVER;
}

bool cli_connect(struct cli *cli, mmd_options options) {
    mmd_close(cli->client);
    cli->client = NULL;
    options.size = sizeof options;
    options.flags |= MMD_EARLY_REFUSALS;
    options.socket = cli->socket;
    options.timeout_us = cli->timeout_s > 0 ? cli_wait_us(cli) : 0;
    return cli_check(cli, mmd_connect(&options, &cli->client));
}

json_t *cli_parse_reply(struct cli *cli, const char *text) {
    json_error_t error;
    json_t *reply = json_loads(text, 0, &error);
    if (reply == NULL)
        cli_fail(cli, FAILURE_SYSTEM, "cannot read the daemon's reply: %s", error.text);
    json_object_del(reply, "id");
    return reply;
}

json_t *cli_matrix_entry(struct cli *cli, const char *name) {
    const char *text = NULL;
    json_t *info = cli_check(cli, mmd_info(cli->client, &text)) ? cli_parse_reply(cli, text) : NULL;
    if (info == NULL)
        return NULL;
    json_t *found = json_object();
    json_t *matrices = json_object_get(info, "matrices");
    for (size_t i = 0; i < json_array_size(matrices); i++) {
        const char *its_name = json_string_value(json_object_get(json_array_get(matrices, i), "name"));
        if (its_name != NULL && strcmp(its_name, name) == 0)
            json_object_update(found, json_array_get(matrices, i));
    }
    json_decref(info);
    return found;
}

#include "clients/c/table_call.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static mmd_status on_reply(struct exchange *exchange, struct scan reply) {
    mmd_client *client = control_client(exchange);
    struct control *control = &client->control;
    uint64_t bytes = 0;
    (void)!scan_count(scan_member(reply, "bytes"), &bytes);
    free(control->reply);
    control->reply = strndup(reply.at, (size_t)(reply.end - reply.at));
    exchange->reply_payload = control->table.payload = table_reply_alloc(&client->control.table, bytes);
    exchange->reply_capacity = control->table.payload_bytes = bytes;
    return control->reply != NULL && control->table.payload != NULL
               ? MMD_OK
               : FAIL(MMD_NO_RESOURCES, "out of memory for a reply");
}

static mmd_status on_backup(struct exchange *exchange, struct scan reply) {
    mmd_client *client = control_client(exchange);
    client->control.table.fd = channel_take_fd(&client->channel);
    client->control.table.has_fd = client->control.table.fd >= 0;
    return client->control.table.has_fd ? on_reply(exchange, reply)
                                        : FAIL(MMD_NO_RESOURCES, "cannot receive the backup's descriptor");
}

mmd_status table_call_send(mmd_client *client, const struct table_request *request, uint64_t deadline_ns) {
    mmd_status status = client_enter(client);
    if (status != MMD_OK ||
        (status = message_check_text(request->table, MMD_NAME_BYTES, "a table's name")) != MMD_OK ||
        (status = control_await_turn(client, deadline_ns)) != MMD_OK)
        return status;
    struct exchange *exchange = &client->control.exchange;
    struct message *message = control_begin(client, request->op);
    message_add_text(message, "table", request->table);
    if (request->payload != NULL)
        message_add_count(message, "bytes", request->payload_bytes);
    if ((status = message_end_with(message, request->fields)) != MMD_OK)
        return status;
    table_reply_clear(&client->control.table);
    exchange->payload = request->payload;
    exchange->payload_bytes = request->payload_bytes;
    exchange->on_reply = strcmp(request->op, "backup") == 0 ? on_backup : on_reply;
    channel_send(&client->channel, exchange);
    return MMD_OK;
}

mmd_status table_call_wait(mmd_client *client, uint64_t deadline_ns) {
    mmd_status status = control_await_turn(client, deadline_ns);
    return status == MMD_OK ? exchange_outcome(&client->control.exchange) : status;
}

static bool is_change(const char *op) {
    static const char *const reads[] = {"tables", "get", "ids", "backup"};
    for (size_t i = 0; i < COUNT_OF(reads); i++) {
        if (strcmp(op, reads[i]) == 0)
            return false;
    }
    return true;
}

mmd_status table_call_end(mmd_client *client, const struct table_request *request, mmd_status status) {
    struct exchange *exchange = &client->control.exchange;
    if (exchange->open) {
        client->control.abandoned = true;
        channel_abandon(&client->channel, exchange);
    }
    if ((status != MMD_PENDING && status != MMD_INTERRUPTED && status != MMD_DISCONNECTED) ||
        !is_change(request->op))
        return status;
    control_withdraw(client, false);
    char cause[ERROR_MESSAGE_BYTES / 2];
    (void)snprintf(cause, sizeof cause, "%s", mmd_last_error());
    return FAIL(status,
                "%s; the outcome of the %s is unknown: it takes effect wholly or not at all, so do it again",
                cause, request->op);
}

mmd_status table_call(mmd_client *client, const struct table_request *request) {
    if (client == NULL)
        return FAIL(MMD_INVALID, "wanted a client, got NULL");
    uint64_t deadline_ns = wait_deadline(client->timeout_us);
    mmd_status status = table_call_send(client, request, deadline_ns);
    return status == MMD_OK ? table_call_end(client, request, table_call_wait(client, deadline_ns)) : status;
}

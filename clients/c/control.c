/* Carries the requests that are no gemm. One is in progress at a time, and its reply takes effect whenever it
 * comes. */
#include "clients/c/client.h"

mmd_client *control_client(struct exchange *exchange) {
    return CONTAINER_OF(exchange, mmd_client, control.exchange);
}

mmd_status control_await_turn(mmd_client *client, uint64_t deadline_ns) {
    return wait_for(client, &client->control.exchange, 0, deadline_ns);
}

struct message *control_begin(mmd_client *client, const char *op) {
    client->control.abandoned = false;
    client->control.exchange.payload_bytes = 0;
    message_begin(&client->control.exchange.request, op);
    return &client->control.exchange.request;
}

mmd_status control_call(mmd_client *client, mmd_status (*on_reply)(struct exchange *, struct scan),
                        uint64_t deadline_ns) {
    struct exchange *exchange = &client->control.exchange;
    exchange->on_reply = on_reply;
    message_end(&exchange->request);
    channel_send(&client->channel, exchange);
    mmd_status status = wait_for(client, exchange, 0, deadline_ns);
    if (status == MMD_OK)
        return exchange_outcome(exchange);
    client->control.abandoned = true;
    channel_abandon(&client->channel, exchange);
    return status;
}

struct scan control_reply_member(const mmd_client *client, const char *key) {
    const char *reply = client->control.reply;
    return scan_member((struct scan){reply, reply + strlen(reply)}, key);
}

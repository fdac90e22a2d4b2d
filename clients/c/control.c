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

void control_withdraw(mmd_client *client, bool is_put) {
    struct exchange *exchange = &client->control.exchange;
    if (!exchange_is_half_sent(exchange))
        return;
    /* These bytes are NaN in every type, so the daemon refuses the put, and the connection can go on. */
    if (is_put && exchange->payload_copy != NULL && exchange->payload_bytes >= sizeof(float))
        memset(exchange->payload_copy, 0xff, exchange->payload_bytes);
    else
        channel_end(&client->channel, "the connection was closed to withdraw a half-sent write");
}

struct scan control_reply_member(const mmd_client *client, const char *key) {
    const char *reply = client->control.reply;
    return scan_member((struct scan){reply, reply + strlen(reply)}, key);
}

/* The public calls for products: their queue, collection and abandonment. */
#include <string.h>

#include "clients/c/client.h"
#include "clients/c/process.h"

static struct exchange *exchange_of(const mmd_client *client, uint32_t slot) {
    return client->products[slot].on_ring ? NULL : &client->socket_products[slot].exchange;
}

static mmd_status read_ring_outcome(mmd_client *client, mmd_result *result) {
    if (ring_client_has_completion(&client->ring))
        return ring_client_collect(&client->ring, result);
    if (atomic_load(&client->ring.view.header->failed) != 0)
        return FAIL(MMD_DEVICE_FAILED, "the daemon's device failed; connect again once it has restarted");
    return FAIL(MMD_DISCONNECTED, "%s", client->channel.end_reason);
}

static mmd_status read_socket_outcome(struct socket_product *sent, mmd_result *result) {
    result->dtype = sent->result.dtype;
    result->columns = sent->result.columns;
    result->version = sent->result.version;
    memcpy(result->label, sent->result.label, sizeof result->label);
    return exchange_outcome(&sent->exchange);
}

/* Removes the oldest product, which has ended. */
static mmd_status collect(mmd_client *client, mmd_result *result) {
    const struct product *product = &client->products[client->first];
    mmd_status status = product->on_ring
                            ? read_ring_outcome(client, result)
                            : read_socket_outcome(&client->socket_products[client->first], result);
    if (status == MMD_OK && product_result_bytes(product, result) > product->room_bytes)
        status = FAIL(MMD_PROTOCOL, "the daemon reports a result bigger than its room");
    if (status == MMD_OK) {
        result->m = product->rows;
        result->bytes = product_result_bytes(product, result);
        if (product->copy_to != NULL)
            memcpy(product->copy_to, mmd_buffer_data(product->c_buffer), result->bytes);
    } else {
        *result = (mmd_result){.size = result->size};
    }
    result->tag = product->tag;

    if (product->a_buffer != NULL) {
        heap_end_use(product->a_buffer);
        heap_end_use(product->c_buffer);
    }
    client->first = (client->first + 1) & (client->slot_count - 1);
    client->count--;
    client->check_peer_ns = 0;
    return status;
}

static mmd_status await_oldest(mmd_client *client, uint64_t deadline_ns) {
    return wait_for(client, exchange_of(client, client->first), client->spin_ns, deadline_ns);
}

static mmd_status drain_abandoned(mmd_client *client, uint64_t deadline_ns) {
    for (; client->abandoned > 0; client->abandoned--) {
        mmd_status status = await_oldest(client, deadline_ns);
        if (status != MMD_OK)
            return status;
        collect(client, &(mmd_result){0});
    }
    return MMD_OK;
}

static mmd_status enter_with_result(mmd_client *client, const mmd_result *result) {
    mmd_status status = client_enter(client);
    if (status == MMD_OK && result != NULL)
        status = failure_check_struct(result, sizeof *result, false, "mmd_result");
    return status;
}

mmd_status gemm_submit(mmd_client *client, const mmd_request *request, const char *search) {
    mmd_status status = client_enter(client);
    if (status != MMD_OK)
        return status;
    if (client->count == client->depth)
        drain_abandoned(client, 0);
    if (client->count == client->depth)
        return failure_constant(MMD_BUSY, "`depth` requests are outstanding; collect one with mmd_wait");
    return submit_product(client, request, search, wait_deadline(client->timeout_us));
}

mmd_status mmd_submit(mmd_client *client, const mmd_request *request) {
    return gemm_submit(client, request, NULL);
}

mmd_status mmd_wait(mmd_client *client, mmd_result *result, int64_t wait_us) {
    mmd_status status = enter_with_result(client, result);
    if (status != MMD_OK)
        return status;
    uint64_t deadline_ns = wait_deadline(wait_us);
    status = drain_abandoned(client, deadline_ns);
    if (status != MMD_OK)
        return status;
    if (client->count == 0) {
        wait_settle(client);
        return failure_constant(MMD_IDLE, "no request is outstanding");
    }
    status = await_oldest(client, deadline_ns);
    return status == MMD_OK ? collect(client, result != NULL ? result : &(mmd_result){0}) : status;
}

mmd_status gemm_run(mmd_client *client, const mmd_request *request, const char *search, mmd_result *result,
                    int64_t wait_us) {
    mmd_status status = enter_with_result(client, result);
    if (status != MMD_OK)
        return status;
    if (mmd_outstanding(client) != 0)
        return failure_constant(MMD_BUSY, "submitted requests are outstanding; collect them with mmd_wait");

    /* An abandoned request may yet write to the very buffer that this one names. */
    uint64_t deadline_ns = wait_deadline(wait_us);
    if ((status = drain_abandoned(client, deadline_ns)) != MMD_OK ||
        (status = submit_product(client, request, search, deadline_ns)) != MMD_OK)
        return status;
    status = await_oldest(client, deadline_ns);
    if (status == MMD_OK)
        return collect(client, result != NULL ? result : &(mmd_result){0});
    mmd_abandon(client);
    return status;
}

mmd_status mmd_gemm(mmd_client *client, const mmd_request *request, mmd_result *result, int64_t wait_us) {
    return gemm_run(client, request, NULL, result, wait_us);
}

size_t mmd_outstanding(const mmd_client *client) {
    return client->count - client->abandoned;
}

void mmd_abandon(mmd_client *client) {
    if (client == NULL || client->generation != process_generation())
        return;
    for (; client->abandoned < client->count; client->abandoned++) {
        uint32_t slot = (client->first + client->abandoned) & (client->slot_count - 1);
        client->products[slot].copy_to = NULL;
        if (!client->products[slot].on_ring)
            channel_abandon(&client->channel, exchange_of(client, slot));
    }
}

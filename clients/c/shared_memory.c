/* Asks the daemon for a ring and for regions. One that a caller gave up waiting for is there for the next
 * call, and so is its refusal. */
#include "clients/c/client.h"

/* Whether the latest request was of this kind, and failed after its caller had stopped waiting. Unless the
 * next call reports that, a caller who never waits long would ask again for ever. */
static bool failed_unseen(const mmd_client *client, mmd_status (*on_reply)(struct exchange *, struct scan)) {
    const struct control *control = &client->control;
    return control->abandoned && control->exchange.on_reply == on_reply && control->exchange.status != MMD_OK;
}

static mmd_status report_failure(mmd_client *client) {
    client->control.abandoned = false;
    return exchange_outcome(&client->control.exchange);
}

static mmd_status on_ring(struct exchange *exchange, struct scan reply) {
    (void)reply; /* the ring's own header says the same */
    mmd_client *client = control_client(exchange);
    int memory_fd = channel_take_fd(&client->channel);
    int wake_fd = channel_take_fd(&client->channel);
    return ring_client_open(&client->ring, memory_fd, wake_fd, client->slot_count);
}

mmd_status shared_memory_open_ring(mmd_client *client, uint64_t deadline_ns) {
    mmd_status status = control_await_turn(client, deadline_ns);
    if (status != MMD_OK || ring_client_is_open(&client->ring))
        return status;
    if (failed_unseen(client, on_ring))
        return report_failure(client);
    message_add_count(control_begin(client, "ring"), "entries", client->slot_count);
    return control_call(client, on_ring, deadline_ns);
}

static mmd_status on_region(struct exchange *exchange, struct scan reply) {
    mmd_client *client = control_client(exchange);
    const struct control *control = &client->control;
    uint64_t region, size;
    if (!scan_count(scan_member(reply, "region"), &region) ||
        !scan_count(scan_member(reply, "size"), &size) || size < control->slab_bytes)
        return FAIL(MMD_PROTOCOL, "the reply to alloc lacks its region or its size");
    return heap_add(client->heap, region, channel_take_fd(&client->channel),
                    control->buffer_bytes != 0 ? control->slab_bytes : size, control->buffer_bytes);
}

static mmd_status add_slab(mmd_client *client, size_t slab_bytes, size_t buffer_bytes, uint64_t deadline_ns) {
    struct message *request = control_begin(client, "alloc");
    message_add_count(request, "size", slab_bytes);
    message_add_text(request, "memory", buffer_bytes == 0 ? "device" : NULL);
    client->control.slab_bytes = slab_bytes;
    client->control.buffer_bytes = buffer_bytes;
    return control_call(client, on_region, deadline_ns);
}

static mmd_status check_buffer_bytes(size_t bytes) {
    if (bytes > HEAP_BUFFER_BYTES_MAX)
        return FAIL(MMD_TOO_LARGE, "a buffer may have %zu bytes, got %zu", HEAP_BUFFER_BYTES_MAX, bytes);
    return MMD_OK;
}

mmd_status shared_memory_take_buffer(mmd_client *client, size_t bytes, uint64_t deadline_ns,
                                     mmd_buffer **buffer) {
    mmd_status status = check_buffer_bytes(bytes);
    if (status != MMD_OK || (*buffer = heap_take(client->heap, bytes)) != NULL)
        return status;
    status = control_await_turn(client, deadline_ns);
    if (status != MMD_OK || (*buffer = heap_take(client->heap, bytes)) != NULL)
        return status;

    size_t buffer_bytes = heap_buffer_bytes(bytes);
    bool was_refused = failed_unseen(client, on_region) && client->control.buffer_bytes != 0;
    if (!was_refused)
        status = add_slab(client, heap_slab_bytes(client->heap, bytes), buffer_bytes, deadline_ns);
    if (was_refused || status == MMD_OVERLOADED || status == MMD_TOO_LARGE) {
        heap_trim(client->heap, 0);
        if (was_refused && client->control.slab_bytes <= buffer_bytes)
            return report_failure(client);
        status = add_slab(client, buffer_bytes, buffer_bytes, deadline_ns);
    }
    if (status == MMD_OK)
        *buffer = heap_take(client->heap, bytes);
    return status;
}

static mmd_status begin_alloc(mmd_client *client, size_t bytes, mmd_buffer **buffer) {
    if (buffer == NULL)
        return FAIL(MMD_INVALID, "wanted a place for the buffer, got NULL");
    *buffer = NULL;
    mmd_status status = client_enter(client);
    if (status == MMD_OK)
        status = client_check_connection(client);
    return status == MMD_OK ? check_buffer_bytes(bytes) : status;
}

mmd_status mmd_buffer_alloc(mmd_client *client, size_t bytes, mmd_buffer **buffer) {
    mmd_status status = begin_alloc(client, bytes, buffer);
    if (status == MMD_OK)
        status = shared_memory_take_buffer(client, bytes, wait_deadline(client->timeout_us), buffer);
    if (status == MMD_OK)
        heap_give_to_caller(*buffer);
    return status;
}

mmd_status mmd_buffer_alloc_device(mmd_client *client, size_t bytes, mmd_buffer **buffer) {
    mmd_status status = begin_alloc(client, bytes, buffer);
    if (status != MMD_OK)
        return status;
    uint64_t deadline_ns = wait_deadline(client->timeout_us);
    status = control_await_turn(client, deadline_ns);
    if (status == MMD_OK && (*buffer = heap_take_device(client->heap, bytes)) == NULL) {
        status = add_slab(client, bytes != 0 ? bytes : 1, 0, deadline_ns);
        *buffer = status == MMD_OK ? heap_take_device(client->heap, bytes) : NULL;
    }
    if (status == MMD_OK)
        heap_give_to_caller(*buffer);
    return status;
}

/* Checks a request, chooses its transport and sends it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "clients/c/client.h"
#include "proto/clock.h"

enum { OFFSET_ALIGNMENT = 16, RETRY_SHARED_NS = 1000000000 };

/* A or C, where the daemon is to find it. */
struct operand {
    char *host; /* NULL in device memory */
    size_t bytes;
    mmd_buffer *buffer; /* NULL if it cannot be used in place */
    size_t offset;      /* in the buffer's region */
};

static mmd_status check_request(const mmd_request *request, size_t *a_bytes) {
    mmd_status status = failure_check_struct(request, sizeof *request, true, "mmd_request");
    if (status != MMD_OK)
        return status;
    if ((request->flags & ~(uint32_t)MMD_MATCH_VERSION) != 0)
        return FAIL(MMD_INVALID, "mmd_request has unknown flags %#x", request->flags);
    if (request->version != 0 && !(request->flags & MMD_MATCH_VERSION))
        return FAIL(MMD_INVALID, "version is set, and would be ignored; add MMD_MATCH_VERSION to flags");
    if (request->out_dtype > MMD_F32)
        return FAIL(MMD_INVALID, "out_dtype must be an mmd_dtype, got %u", request->out_dtype);
    if (request->reduce > MMD_REDUCE_LOGSUMEXP)
        return FAIL(MMD_INVALID, "reduce must be an mmd_reduce, got %u", request->reduce);
    status = message_check_text(request->matrix, MMD_NAME_BYTES, "matrix");
    if (status == MMD_OK)
        status = message_check_text(request->label, MMD_LABEL_BYTES, "label");
    return status == MMD_OK ? message_check_tensor(request->m, request->k, request->dtype, a_bytes) : status;
}

/* Completes an operand of which only the size is set, from a pointer or else a buffer and an offset. */
static mmd_status locate(const mmd_client *client, const char *name, const void *pointer,
                         const mmd_buffer *buffer, size_t offset, struct operand *operand) {
    if (buffer != NULL) {
        if (pointer != NULL)
            return FAIL(MMD_INVALID, "give %s or %s_buffer, not both", name, name);
        if (buffer->slab->heap != client->heap)
            return FAIL(MMD_INVALID, "%s_buffer belongs to another client; allocate it from this one", name);
    } else if (pointer == NULL && operand->bytes != 0) {
        return FAIL(MMD_INVALID, "wanted %zu bytes at %s, got NULL", operand->bytes, name);
    } else {
        operand->host = (char *)pointer;
        buffer = operand->bytes != 0 ? heap_find(client->heap, pointer) : NULL;
        if (buffer == NULL)
            return MMD_OK;
        offset = (size_t)(operand->host - buffer->slab->memory) - buffer->offset;
    }

    const struct slab *slab = buffer->slab;
    if (!buffer->with_caller)
        return FAIL(MMD_INVALID, "%s lies in a buffer that has been freed", name);
    if (offset > slab->buffer_bytes || operand->bytes > slab->buffer_bytes - offset)
        return FAIL(MMD_INVALID, "%s takes %zu bytes from offset %zu, and its buffer has %zu", name,
                    operand->bytes, offset, slab->buffer_bytes);
    operand->offset = buffer->offset + offset;
    operand->host = slab->memory != NULL ? slab->memory + operand->offset : NULL;
    if (offset % OFFSET_ALIGNMENT == 0 || slab->memory == NULL)
        operand->buffer = (mmd_buffer *)buffer;
    return MMD_OK;
}

static bool on_device(const struct operand *operand) {
    return operand->buffer != NULL && operand->host == NULL;
}

static bool overlap(const struct operand *a, const struct operand *c) {
    uintptr_t a_at = (uintptr_t)a->host, c_at = (uintptr_t)c->host;
    return a_at != 0 && c_at != 0 && a_at < c_at + c->bytes && c_at < a_at + a->bytes;
}

/* Whether the automatic transport does without the shared memory that this status denies it. */
static bool falls_back(const mmd_client *client, mmd_status status, uint64_t *retry_ns) {
    if (client->transport != MMD_TRANSPORT_AUTO || (status != MMD_OVERLOADED && status != MMD_TOO_LARGE &&
                                                    status != MMD_NO_RESOURCES && status != MMD_PROTOCOL))
        return false;
    uint64_t now_ns = clock_now_ns();
    if (now_ns >= *retry_ns)
        *retry_ns = now_ns + RETRY_SHARED_NS;
    return true;
}

static bool is_too_soon(uint64_t retry_ns) {
    return retry_ns != 0 && clock_now_ns() < retry_ns;
}

static mmd_status want_ring(mmd_client *client, uint64_t deadline_ns) {
    if (ring_client_is_open(&client->ring) || client->transport == MMD_TRANSPORT_REGIONS ||
        is_too_soon(client->retry_ring_ns))
        return MMD_OK;
    mmd_status status = shared_memory_open_ring(client, deadline_ns);
    if (status == MMD_PROTOCOL && client->transport == MMD_TRANSPORT_AUTO)
        client->retry_ring_ns = UINT64_MAX; /* another layout stays another layout */
    return falls_back(client, status, &client->retry_ring_ns) ? MMD_OK : status;
}

/* Puts the operand's buffer to use, or a staging buffer if it has none. */
static mmd_status hold(mmd_client *client, struct operand *operand, uint64_t deadline_ns) {
    if (operand->buffer == NULL) {
        mmd_status status = MMD_OK;
        if (operand->bytes > HEAP_BUFFER_BYTES_MAX || !is_too_soon(client->retry_alloc_ns))
            status = shared_memory_take_buffer(client, operand->bytes, deadline_ns, &operand->buffer);
        else if ((operand->buffer = heap_take(client->heap, operand->bytes)) == NULL)
            status = FAIL(MMD_OVERLOADED, "the daemon has no shared memory to spare; try again shortly");
        if (status != MMD_OK)
            return status;
        operand->offset = operand->buffer->offset;
    }
    heap_use(operand->buffer);
    return MMD_OK;
}

static mmd_status hold_both(mmd_client *client, struct operand *a, struct operand *c, struct product *product,
                            uint64_t deadline_ns) {
    mmd_status status = hold(client, a, deadline_ns);
    if (status != MMD_OK)
        return status;
    status = hold(client, c, deadline_ns);
    if (status != MMD_OK) {
        heap_end_use(a->buffer);
        return status;
    }
    if (a->buffer->staging && a->host != NULL)
        memcpy(mmd_buffer_data(a->buffer), a->host, a->bytes);
    product->a_buffer = a->buffer;
    product->c_buffer = c->buffer;
    product->copy_to = c->buffer->staging ? c->host : NULL;
    return MMD_OK;
}

static uint32_t timeout_us_of(const mmd_request *request) {
    return request->timeout_us < UINT32_MAX ? (uint32_t)request->timeout_us : UINT32_MAX;
}

static void send_on_ring(mmd_client *client, const mmd_request *request, const char *search,
                         const struct operand *a, const struct operand *c) {
    struct ring_entry entry = {
        .dtype = (uint8_t)request->dtype,
        .out_dtype = (uint8_t)request->out_dtype,
        .reduce = (uint8_t)request->reduce,
        .rows = (uint32_t)request->m,
        .columns = (uint32_t)request->k,
        .in_region = a->buffer->slab->region,
        .in_offset = a->offset,
        .out_region = c->buffer->slab->region,
        .out_offset = c->offset,
        .out_size = c->bytes,
        .top_k = request->top_k,
        .timeout_us = timeout_us_of(request),
    };
    ring_client_submit(&client->ring, &entry, request, search);
}

struct product_reply {
    struct scan shape, dtype, version, label, bytes;
};

/* In one pass, since looking for each member took half of a client's instructions. */
static struct product_reply split_reply(struct scan reply) {
    struct product_reply members = {0};
    for (struct scan name, value; value = scan_next_member(&reply, &name), scan_found(name);) {
        if (scan_is(name, "\"shape\""))
            members.shape = value;
        else if (scan_is(name, "\"dtype\""))
            members.dtype = value;
        else if (scan_is(name, "\"version\""))
            members.version = value;
        else if (scan_is(name, "\"label\""))
            members.label = value;
        else if (scan_is(name, "\"bytes\""))
            members.bytes = value;
    }
    return members;
}

static mmd_status on_product(struct exchange *exchange, struct scan reply) {
    struct socket_product *sent = CONTAINER_OF(exchange, struct socket_product, exchange);
    const struct product *product = sent->product;
    mmd_result *result = &sent->result;
    struct product_reply members = split_reply(reply);
    scan_text(members.label, result->label, sizeof result->label);
    if (!message_shape(members.shape, &result->m, &result->columns) || result->m != product->rows ||
        result->columns > MATRIX_N_MAX || !message_dtype(members.dtype, &result->dtype) ||
        (!message_version(members.version, &result->version) && product->index_bytes != sizeof(int64_t)))
        return FAIL(MMD_PROTOCOL, "the reply to a gemm lacks its shape, dtype or version");

    uint64_t bytes = product_result_bytes(product, result), payload_bytes = 0;
    if (bytes > product->room_bytes)
        return FAIL(MMD_BAD_REQUEST, "out: the tensor takes %" PRIu64 " bytes, and was given room for %zu",
                    bytes, product->room_bytes);
    bool as_payload = product->c_buffer == NULL && bytes != 0;
    if (as_payload && (!scan_count(members.bytes, &payload_bytes) || payload_bytes != bytes))
        return FAIL(MMD_PROTOCOL, "the result should have %" PRIu64 " bytes, and has %" PRIu64, bytes,
                    payload_bytes);
    return MMD_OK;
}

static void describe(struct message *message, const mmd_request *request, bool is_search) {
    message_begin(message, is_search ? "search" : "gemm");
    message_add_text(message, is_search ? "table" : "matrix", request->matrix);
    message_add_shape(message, request->m, request->k);
    message_add_text(message, "dtype", dtype_name((enum dtype)request->dtype));
    message_add_text(message, "label", request->label);
    if (request->out_dtype != MMD_DTYPE_DEFAULT && !is_search)
        message_add_text(message, "out_dtype", dtype_name((enum dtype)request->out_dtype));
    if (request->top_k != 0)
        message_add_count(message, is_search ? "k" : "top_k", request->top_k);
    if (request->reduce != MMD_REDUCE_NONE)
        message_add_text(message, "reduce", reduce_name((enum reduce)request->reduce));
    if (request->flags & MMD_MATCH_VERSION)
        message_add_version(message, request->version);
    if (request->timeout_us != 0)
        message_add_count(message, "timeout_us", timeout_us_of(request));
}

static mmd_status send_on_socket(mmd_client *client, const mmd_request *request, const char *search,
                                 const struct operand *a, const struct operand *c,
                                 const struct product *product) {
    struct socket_product *sent = &client->socket_products[product - client->products];
    struct exchange *exchange = &sent->exchange;
    bool as_payload = product->a_buffer == NULL;
    sent->product = product;
    exchange->on_reply = on_product;
    exchange->payload = a->host;
    exchange->payload_bytes = as_payload ? a->bytes : 0;
    exchange->reply_payload = c->host;
    exchange->reply_capacity = as_payload ? c->bytes : 0;

    describe(&exchange->request, request, search != NULL);
    if (as_payload) {
        message_add_count(&exchange->request, "bytes", a->bytes);
    } else {
        message_add_range(&exchange->request, "in", product->a_buffer->slab->region, a->offset, UINT64_MAX);
        message_add_range(&exchange->request, "out", product->c_buffer->slab->region, c->offset, c->bytes);
    }
    mmd_status status = message_end_with(&exchange->request, search);
    if (status == MMD_OK)
        channel_send(&client->channel, exchange);
    return status;
}

/* Leaves the product with buffers, or without them to go as a payload. */
static mmd_status choose_transport(mmd_client *client, struct operand *a, struct operand *c,
                                   struct product *product, uint64_t deadline_ns) {
    bool needs_regions = on_device(a) || on_device(c);
    if (client->transport == MMD_TRANSPORT_PAYLOAD)
        return needs_regions
                   ? FAIL(MMD_INVALID, "device memory cannot go as a payload; use another transport")
                   : MMD_OK;
    mmd_status status = want_ring(client, deadline_ns);
    if (status != MMD_OK)
        return status;
    status = hold_both(client, a, c, product, deadline_ns);
    product->on_ring = status == MMD_OK && ring_client_is_open(&client->ring);
    return !needs_regions && falls_back(client, status, &client->retry_alloc_ns) ? MMD_OK : status;
}

static mmd_status want_socket_products(mmd_client *client) {
    if (client->socket_products == NULL)
        client->socket_products = calloc(client->slot_count, sizeof *client->socket_products);
    if (client->socket_products != NULL)
        return MMD_OK;
    return FAIL(MMD_NO_RESOURCES, "out of memory for %u requests; lower depth", client->depth);
}

mmd_status submit_product(mmd_client *client, const mmd_request *request, const char *search,
                          uint64_t deadline_ns) {
    struct operand a = {0}, c = {0};
    mmd_status status = check_request(request, &a.bytes);
    if (status != MMD_OK)
        return status;
    c.bytes = request->c_bytes;
    if ((status = locate(client, "a", request->a, request->a_buffer, request->a_offset, &a)) != MMD_OK ||
        (status = locate(client, "c", request->c, request->c_buffer, request->c_offset, &c)) != MMD_OK ||
        (status = client_check_connection(client)) != MMD_OK)
        return status;
    if (overlap(&a, &c))
        return FAIL(MMD_INVALID, "a and c overlap; give the result a place of its own");

    struct product *product = &client->products[(client->first + client->count) & (client->slot_count - 1)];
    *product = (struct product){.tag = request->tag, .rows = request->m, .room_bytes = c.bytes};
    if (request->top_k != 0)
        product->index_bytes = search != NULL ? sizeof(int64_t) : sizeof(int32_t);
    if ((status = choose_transport(client, &a, &c, product, deadline_ns)) != MMD_OK)
        return status;
    product->on_ring &= search == NULL || strlen(search) < RING_TEXT_BYTES;
    if (product->on_ring)
        send_on_ring(client, request, search, &a, &c);
    else if ((status = want_socket_products(client)) == MMD_OK)
        status = send_on_socket(client, request, search, &a, &c, product);
    if (status == MMD_OK) {
        client->count++;
    } else if (product->a_buffer != NULL) {
        heap_end_use(product->a_buffer);
        heap_end_use(product->c_buffer);
    }
    return status;
}

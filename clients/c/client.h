/* The inside of an mmd_client, which one thread uses at a time. */
#ifndef CLIENTS_C_CLIENT_H
#define CLIENTS_C_CLIENT_H

#include <sys/types.h>
#include <sys/un.h>

#include "clients/c/heap.h"
#include "clients/c/ring_client.h"
#include "clients/c/table_reply.h"

#define CLIENT_NO_DEADLINE UINT64_MAX

/* A gemm or a search between its submission and its collection. */
struct product {
    uint64_t tag, rows;
    size_t room_bytes;
    uint8_t index_bytes; /* that go with each value of the result */
    bool on_ring;
    mmd_buffer *a_buffer, *c_buffer; /* in use; NULL for a payload */
    void *copy_to;                   /* the caller's C, if `c_buffer` only stands in for it */
};

/* What a product needs besides when it goes through the socket. */
struct socket_product {
    const struct product *product;
    mmd_result result;
    struct exchange exchange;
};

/* The one request in progress that is no gemm. */
struct control {
    size_t slab_bytes, buffer_bytes; /* of an alloc */
    char *reply;                     /* of the others */
    bool abandoned;                  /* its caller stopped waiting */
    struct table_reply table;
    struct exchange exchange;
};

struct mmd_client {
    mmd_transport transport;
    bool interruptible;
    uint64_t spin_ns;   /* UINT64_MAX for always */
    int64_t timeout_us; /* as a wait_us */
    unsigned generation;
    pid_t pid;

    /* A circular queue of `slot_count`, a power of two. Its first `abandoned` have nobody waiting. */
    struct product *products;
    struct socket_product *socket_products;
    uint32_t depth, slot_count, first, count, abandoned;

    struct heap *heap;
    struct ring_client ring;
    uint64_t check_peer_ns;                 /* when a spinning wait next looks at the socket; 0 if unset */
    uint64_t retry_ring_ns, retry_alloc_ns; /* until then, the automatic transport does not ask again */
    int poll_fd;                            /* -1 until the caller asks for it */
    uint32_t polled_socket, polled_ring;    /* the events that it watches for */

    struct channel channel;
    struct control control;
    char path[sizeof((struct sockaddr_un *)NULL)->sun_path];
};

/* client.c */

/* Begins a public call: checks the client, and takes back freed buffers. */
MUST_CHECK mmd_status client_enter(mmd_client *client);
/* MMD_OK, or why the connection has ended. */
MUST_CHECK mmd_status client_check_connection(const mmd_client *client);

/* wait.c */

/* Reads no clock for MMD_FOREVER and 0. */
uint64_t wait_deadline(int64_t wait_us);
/* Waits until `exchange` is not open, or for NULL until the ring has a completion or the connection ends.
 * Otherwise MMD_PENDING or MMD_INTERRUPTED. */
MUST_CHECK mmd_status wait_for(mmd_client *client, const struct exchange *exchange, uint64_t spin_ns,
                               uint64_t deadline_ns);
/* With nothing outstanding: leaves the caller's poll descriptor unreadable. */
void wait_settle(mmd_client *client);

/* control.c: await the turn, begin a request, add its fields and any payload, and call. */

/* Waits out a request that an earlier call gave up on. */
MUST_CHECK mmd_status control_await_turn(mmd_client *client, uint64_t deadline_ns);
struct message *control_begin(mmd_client *client, const char *op);
MUST_CHECK mmd_status control_call(mmd_client *client, mmd_status (*on_reply)(struct exchange *, struct scan),
                                   uint64_t deadline_ns);
/* After giving up on a change. If it is half sent it then never takes effect, since a later call that
 * finished it would undo what other connections had written meanwhile. */
void control_withdraw(mmd_client *client, bool is_put);
/* Of the last reply that was kept. */
struct scan control_reply_member(const mmd_client *client, const char *key);
/* For an `on_reply`. */
mmd_client *control_client(struct exchange *exchange);

/* shared_memory.c */

MUST_CHECK mmd_status shared_memory_open_ring(mmd_client *client, uint64_t deadline_ns);
/* A buffer from the heap, grown if need be. Then either give it to the caller or use it. */
MUST_CHECK mmd_status shared_memory_take_buffer(mmd_client *client, size_t bytes, uint64_t deadline_ns,
                                                mmd_buffer **buffer);

/* submit.c */

MUST_CHECK mmd_status submit_product(mmd_client *client, const mmd_request *request, const char *search,
                                     uint64_t deadline_ns);

/* gemm.c: mmd_submit and mmd_gemm. Here and above, a `search` that is not NULL makes the request a search of
 * the table `matrix` for the `top_k` best rows. It is a JSON object of the filter's fields. */

MUST_CHECK mmd_status gemm_submit(mmd_client *client, const mmd_request *request, const char *search);
MUST_CHECK mmd_status gemm_run(mmd_client *client, const mmd_request *request, const char *search,
                               mmd_result *result, int64_t wait_us);

static inline uint64_t product_result_bytes(const struct product *product, const mmd_result *result) {
    size_t value_bytes = dtype_bytes((enum dtype)result->dtype) + product->index_bytes;
    return product->rows * result->columns * value_bytes;
}

#endif

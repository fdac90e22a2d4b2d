/* The one request object that every transport makes, and its one validator.
 * The transport owns the request and its buffers, and leaves them alone from submission until `done`. */
#ifndef DAEMON_CORE_REQUEST_H
#define DAEMON_CORE_REQUEST_H

#include "daemon/core/registry.h"

/* A gemm as a client stated it. */
struct gemm_call {
    const char *matrix; /* NULL for the default */
    const char *label;  /* NULL for any */
    bool has_version;
    uint64_t version;
    uint64_t rows, columns;
    enum dtype dtype;
    enum dtype out_dtype; /* DTYPE_NONE for that of the rows */
    uint64_t top_k;       /* 0 for none */
    enum reduce reduce;
    uint64_t timeout_us; /* 0 for none */
};

/* Where a tensor's rows lie: all at `start`, or, if `chunks` is set, `rows_per_chunk` in each of those. */
struct row_store {
    struct buffer_ref start;
    const struct buffer_ref *chunks;
    uint64_t rows_per_chunk;
};

/* Where `row` starts. Lowers `*rows` to the number that follow it without a gap. */
static inline struct buffer_ref row_store_at(const struct row_store *store, size_t row_bytes, uint64_t row,
                                             uint64_t *rows) {
    struct buffer_ref place = store->start;
    if (store->chunks != NULL) {
        place = store->chunks[row / store->rows_per_chunk];
        row %= store->rows_per_chunk;
        if (*rows > store->rows_per_chunk - row)
            *rows = store->rows_per_chunk - row;
    }
    place.offset += row * row_bytes;
    return place;
}

/* Whose turn it is: one for each connection, ring or HTTP client.
 * It starts zeroed, and stays in place until the last of its requests is done. */
struct flow {
    atomic_bool cancelled; /* set from any thread: work not yet begun ends with STATUS_UNAVAILABLE */
    struct list subqueues; /* the batcher's own */
};

/* One flow's waiting requests for one matrix, in order. It lives in the first of them. The batcher's own. */
struct subqueue {
    struct list_node in_queue, in_flow;
    struct request *last;
    uint64_t rows;
};

struct request {
    /* Set by request_validate. */
    struct matrix *matrix; /* a reference, which the transport releases after `done` */
    struct product_options options;
    uint64_t rows;
    size_t a_row_bytes, c_row_bytes, indices_row_bytes;
    uint64_t timeout_us;

    /* Only for a table. A search is a top_k whose `c` holds the int64 ids, and whose `indices` the scores: in
     * that order, both are aligned when one follows the other. */
    const struct search_filter *filter; /* NULL for none */
    bool has_threshold;
    float threshold;
    const struct table_write *write; /* makes it a write of the daemon's own, with one row and no tensors */
    bool write_continues;            /* no search may see this write without the next */

    /* Set by the transport. */
    struct row_store a, c, indices;
    struct flow *flow;
    uint64_t accepted_ns;
    void (*done)(struct request *); /* called once, on the engine thread; must not block */

    /* Set by the engine before `done`. */
    enum status status;
    uint64_t bad_row; /* with STATUS_BAD_REQUEST: a query that cannot be scored */

    /* The engine's own; the transport need not clear them. */
    bool internal; /* the daemon's own check: outside the stats, never held back, and no cause to spin */
    struct request *next;
    uint64_t taken_rows; /* given to passes */
    uint64_t open_rows;  /* waiting or running */
    uint64_t started_ns;
    struct subqueue subqueue;
};

/* Checks `call` against the catalog and `limits.tensor_bytes`, and fills the first group of `request`.
 * On failure no reference is held. Any thread; neither locks nor allocates. */
MUST_CHECK bool request_validate(const struct gemm_call *call, const struct catalog *catalog,
                                 uint64_t tensor_bytes, struct request *request, struct error *error);

/* The same for a search, of which `call` has the table as `matrix`, and k as `top_k`. The filter and the
 * threshold are the caller's to set. */
MUST_CHECK bool request_validate_search(const struct gemm_call *call, const struct catalog *catalog,
                                        uint64_t tensor_bytes, struct request *request, struct error *error);

/* The table of that name, or NULL with an error that lists the others. Takes no reference. */
struct matrix *request_find_table(const char *name, const struct catalog *catalog, struct error *error);

/* The matrix that `call` asks for, or NULL. Takes no reference. */
struct matrix *request_choose_matrix(const struct gemm_call *call, const struct catalog *catalog);

/* Counts an error that a transport answers without the engine, request_validate's included, under the matrix
 * that `call` asks for. `call` is NULL for an error that concerns none. Any thread. */
void request_count_refusal(const struct gemm_call *call, const struct catalog *catalog, enum status status);

/* The message for a request that the engine ended with an error. */
void request_explain(const struct request *request, struct error *error);

#endif

/* A tensor in chunks of the pinned pool, each holding whole rows. It is written and read as one run of bytes,
 * and takes its chunks only as they are needed. Its holder owns it, and does not move it once it has a chunk.
 * Taking and releasing chunks is for the loop thread; any one thread may use the bytes. */
#ifndef DAEMON_FRONT_MEMORY_TENSOR_H
#define DAEMON_FRONT_MEMORY_TENSOR_H

#include <sys/uio.h>

#include "daemon/front/memory/pool.h"

/* All zeros is a valid tensor of no bytes. */
struct tensor {
    struct pool *pool;
    size_t bytes, chunk_bytes;
    uint64_t rows_per_chunk;
    struct buffer_ref *chunks; /* `only_chunk`, unless it takes several */
    struct buffer_ref only_chunk;
    size_t chunk_count;      /* taken so far */
    uint64_t expected_bytes; /* of its request, and not yet taken */
};

/* Takes no memory. */
void tensor_init(struct tensor *tensor, struct pool *pool, uint64_t rows, size_t row_bytes);
/* Over host memory of the caller's instead, which the device cannot use. */
void tensor_borrow(struct tensor *tensor, const struct backend_buffer *buffer);
/* Leaves it all zeros. */
void tensor_release(struct tensor *tensor);

/* For rows still to come, as pool_expect; `request_bytes` covers them and their result. The expectation ends
 * with tensor_arrived, when the result is about to be reserved, or with the release. */
MUST_CHECK bool tensor_expect(struct tensor *tensor, uint64_t request_bytes, struct error *error);
void tensor_arrived(struct tensor *tensor);

/* Takes the chunks for its first `bytes`; pass `tensor->bytes` for all. After a failure, release it. */
MUST_CHECK bool tensor_reserve(struct tensor *tensor, size_t bytes, struct error *error);

/* For bytes that have not come yet: takes their chunks only if the pool has the room. */
MUST_CHECK bool tensor_reserve_ahead(struct tensor *tensor, size_t bytes);
/* Gives back the chunks beyond its first `bytes`, and expects them again. */
void tensor_trim(struct tensor *tensor, size_t bytes);

/* The reserved bytes from `offset` to the end of their chunk. */
struct iovec tensor_span(const struct tensor *tensor, size_t offset);
/* Copy into and out of reserved bytes. */
void tensor_write(struct tensor *tensor, size_t offset, const void *from, size_t bytes);
void tensor_read(const struct tensor *tensor, size_t offset, void *to, size_t bytes);

/* As pool_chunk_state, over all its chunks. A request is submitted only once its tensors are registered. */
enum pool_state tensor_state(const struct tensor *tensor, struct error *error);
/* For a request, once wholly reserved. */
struct row_store tensor_row_store(const struct tensor *tensor);

#endif

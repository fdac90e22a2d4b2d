/* A tensor in chunks of the pinned pool, each holding whole rows. It is written and read as one run of bytes.
 * Its owner does not move it once it has chunks. Taking and releasing them is for the loop thread; any one
 * thread may use the bytes. */
#ifndef DAEMON_FRONT_MEMORY_TENSOR_H
#define DAEMON_FRONT_MEMORY_TENSOR_H

#include <sys/uio.h>

#include "daemon/front/memory/pool.h"

/* All zeros is a valid tensor of no bytes. */
struct tensor {
    size_t bytes, chunk_bytes;
    uint64_t rows_per_chunk;
    struct buffer_ref *chunks; /* `only_chunk`, unless it takes several */
    struct buffer_ref only_chunk;
    size_t chunk_count; /* 0 until it has its memory */
};

/* Gives it a shape, and takes no memory. It keeps what it has, unless the shape changes. */
void tensor_describe(struct tensor *tensor, uint64_t rows, size_t row_bytes);
/* Takes all of its chunks or none. Does nothing if it has them. */
MUST_CHECK enum grant tensor_take(struct tensor *tensor, struct pool *pool, struct error *error);
/* Gives its chunks back, and keeps its shape. */
void tensor_release(struct tensor *tensor);

/* The bytes from `offset` to the end of their chunk. */
struct iovec tensor_span(const struct tensor *tensor, size_t offset);
void tensor_write(struct tensor *tensor, size_t offset, const void *from, size_t bytes);

/* As pool_chunk_state, over all its chunks. */
enum grant tensor_state(const struct tensor *tensor, struct error *error);
struct row_store tensor_row_store(const struct tensor *tensor);

#endif

#include "daemon/front/memory/tensor.h"

#include <stdlib.h>
#include <string.h>

/* About what one read of a socket brings, and small enough to fill the gaps that others leave in a slab. */
enum { CHUNK_BYTES = 256 << 10 };

void tensor_describe(struct tensor *tensor, uint64_t rows, size_t row_bytes) {
    uint64_t rows_per_chunk = row_bytes == 0 || row_bytes > CHUNK_BYTES ? 1 : CHUNK_BYTES / row_bytes;
    if (tensor->bytes != rows * row_bytes || tensor->rows_per_chunk != rows_per_chunk)
        tensor_release(tensor);
    tensor->bytes = rows * row_bytes;
    tensor->chunk_bytes = rows_per_chunk * row_bytes;
    tensor->rows_per_chunk = rows_per_chunk;
}

static size_t bytes_of_chunk(const struct tensor *tensor, size_t index) {
    return least(tensor->bytes - index * tensor->chunk_bytes, tensor->chunk_bytes);
}

void tensor_release(struct tensor *tensor) {
    if (tensor->chunks == NULL)
        return;
    for (size_t i = 0; i < tensor->chunk_count; i++)
        pool_give(tensor->chunks[i], bytes_of_chunk(tensor, i));
    if (tensor->chunks != &tensor->only_chunk)
        free(tensor->chunks);
    tensor->chunks = NULL;
    tensor->chunk_count = 0;
}

enum grant tensor_take(struct tensor *tensor, struct pool *pool, struct error *error) {
    if (tensor->bytes == 0 || tensor->chunks != NULL)
        return GRANT_GIVEN;
    size_t count = tensor->bytes <= tensor->chunk_bytes ? 1 : divide_up(tensor->bytes, tensor->chunk_bytes);
    tensor->chunks = count == 1 ? &tensor->only_chunk : calloc(count, sizeof *tensor->chunks);
    if (tensor->chunks == NULL) {
        budget_host_exhausted(error);
        return GRANT_REFUSED;
    }
    for (size_t i = 0; i < count; tensor->chunk_count = ++i) {
        enum grant grant = pool_take(pool, bytes_of_chunk(tensor, i), &tensor->chunks[i], error);
        if (grant != GRANT_GIVEN) {
            tensor_release(tensor);
            return grant;
        }
    }
    return GRANT_GIVEN;
}

struct iovec tensor_span(const struct tensor *tensor, size_t offset) {
    size_t index = offset / tensor->chunk_bytes;
    size_t within = offset % tensor->chunk_bytes;
    const struct buffer_ref *chunk = &tensor->chunks[index];
    return (struct iovec){.iov_base = (char *)chunk->buffer->host + chunk->offset + within,
                          .iov_len = bytes_of_chunk(tensor, index) - within};
}

void tensor_write(struct tensor *tensor, size_t offset, const void *from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        struct iovec span = tensor_span(tensor, offset + done);
        size_t step = least(span.iov_len, bytes - done);
        memcpy(span.iov_base, (const char *)from + done, step);
        done += step;
    }
}

enum grant tensor_state(const struct tensor *tensor, struct error *error) {
    enum grant state = GRANT_GIVEN;
    for (size_t i = 0; i < tensor->chunk_count && state == GRANT_GIVEN; i++)
        state = pool_chunk_state(tensor->chunks[i], error);
    return state;
}

static bool is_contiguous(const struct tensor *tensor) {
    for (size_t i = 1; i < tensor->chunk_count; i++)
        if (tensor->chunks[i].buffer != tensor->chunks[0].buffer ||
            tensor->chunks[i].offset != tensor->chunks[0].offset + i * tensor->chunk_bytes)
            return false;
    return true;
}

/* A device takes one run of rows faster than several, whose addresses it must first fetch. */
struct row_store tensor_row_store(const struct tensor *tensor) {
    if (tensor->chunk_count == 0)
        return (struct row_store){0};
    if (is_contiguous(tensor))
        return (struct row_store){.start = tensor->chunks[0]};
    return (struct row_store){.chunks = tensor->chunks, .rows_per_chunk = tensor->rows_per_chunk};
}

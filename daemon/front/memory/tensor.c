#include "daemon/front/memory/tensor.h"

#include <stdlib.h>
#include <string.h>

#include "proto/arithmetic.h"

/* About what one read of a socket brings, so that a declared size costs little until its bytes come. */
enum { CHUNK_BYTES = 256 << 10 };

void tensor_init(struct tensor *tensor, struct pool *pool, uint64_t rows, size_t row_bytes) {
    uint64_t rows_per_chunk = row_bytes == 0 || row_bytes > CHUNK_BYTES ? 1 : CHUNK_BYTES / row_bytes;
    *tensor = (struct tensor){.pool = pool,
                              .bytes = rows * row_bytes,
                              .chunk_bytes = rows_per_chunk * row_bytes,
                              .rows_per_chunk = rows_per_chunk};
}

void tensor_borrow(struct tensor *tensor, const struct backend_buffer *buffer) {
    *tensor = (struct tensor){.bytes = buffer->bytes,
                              .chunk_bytes = buffer->bytes,
                              .chunks = &tensor->only_chunk,
                              .only_chunk = {.buffer = buffer},
                              .chunk_count = 1};
}

static size_t bytes_of_chunk(const struct tensor *tensor, size_t index) {
    size_t rest = tensor->bytes - index * tensor->chunk_bytes;
    return least(rest, tensor->chunk_bytes);
}

bool tensor_expect(struct tensor *tensor, uint64_t request_bytes, struct error *error) {
    if (!pool_expect(tensor->pool, request_bytes, error))
        return false;
    tensor->expected_bytes = request_bytes;
    return true;
}

static void forget(struct tensor *tensor, uint64_t bytes) {
    bytes = least(bytes, tensor->expected_bytes);
    if (bytes == 0)
        return;
    pool_forget(tensor->pool, bytes);
    tensor->expected_bytes -= bytes;
}

void tensor_arrived(struct tensor *tensor) {
    forget(tensor, tensor->expected_bytes);
}

void tensor_release(struct tensor *tensor) {
    forget(tensor, tensor->expected_bytes);
    for (size_t i = 0; tensor->pool != NULL && i < tensor->chunk_count; i++)
        pool_give(tensor->chunks[i], bytes_of_chunk(tensor, i));
    if (tensor->chunks != &tensor->only_chunk)
        free(tensor->chunks);
    *tensor = (struct tensor){0};
}

/* The list doubles whenever its length is a power of two. */
static bool make_room_in_list(struct tensor *tensor, struct error *error) {
    size_t count = tensor->chunk_count;
    if (tensor->bytes <= tensor->chunk_bytes) {
        tensor->chunks = &tensor->only_chunk;
    } else if ((count & (count - 1)) == 0) {
        struct buffer_ref *chunks = reallocarray(tensor->chunks, count == 0 ? 1 : 2 * count, sizeof *chunks);
        if (chunks == NULL)
            return budget_host_exhausted(error);
        tensor->chunks = chunks;
    }
    return true;
}

bool tensor_reserve(struct tensor *tensor, size_t bytes, struct error *error) {
    while (tensor->chunk_count * tensor->chunk_bytes < bytes) {
        size_t index = tensor->chunk_count;
        if (!make_room_in_list(tensor, error) ||
            !pool_take(tensor->pool, bytes_of_chunk(tensor, index), &tensor->chunks[index], error))
            return false;
        tensor->chunk_count++;
        forget(tensor, bytes_of_chunk(tensor, index));
    }
    return true;
}

bool tensor_reserve_ahead(struct tensor *tensor, size_t bytes) {
    size_t had_bytes = tensor->chunk_count * tensor->chunk_bytes;
    struct error ignored;
    if (bytes <= had_bytes || (pool_has_room(tensor->pool, bytes - had_bytes + tensor->chunk_bytes) &&
                               tensor_reserve(tensor, bytes, &ignored)))
        return true;
    tensor_trim(tensor, had_bytes);
    return false;
}

void tensor_trim(struct tensor *tensor, size_t bytes) {
    while (tensor->chunk_count > divide_up(bytes, tensor->chunk_bytes)) {
        size_t chunk_bytes = bytes_of_chunk(tensor, --tensor->chunk_count);
        pool_give(tensor->chunks[tensor->chunk_count], chunk_bytes);
        pool_expect_again(tensor->pool, chunk_bytes);
        tensor->expected_bytes += chunk_bytes;
    }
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

void tensor_read(const struct tensor *tensor, size_t offset, void *to, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        struct iovec span = tensor_span(tensor, offset + done);
        size_t step = least(span.iov_len, bytes - done);
        memcpy((char *)to + done, span.iov_base, step);
        done += step;
    }
}

enum pool_state tensor_state(const struct tensor *tensor, struct error *error) {
    for (size_t i = 0; i < tensor->chunk_count; i++) {
        enum pool_state state = pool_chunk_state(tensor->chunks[i], error);
        if (state != POOL_REGISTERED)
            return state;
    }
    return POOL_REGISTERED;
}

struct row_store tensor_row_store(const struct tensor *tensor) {
    if (tensor->chunk_count <= 1)
        return (struct row_store){.start = tensor->only_chunk};
    return (struct row_store){.chunks = tensor->chunks, .rows_per_chunk = tensor->rows_per_chunk};
}

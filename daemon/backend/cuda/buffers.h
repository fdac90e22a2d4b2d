/* Memory shared with clients: their host mappings, and device memory that they import. Loader thread. */
#ifndef DAEMON_BACKEND_CUDA_BUFFERS_H
#define DAEMON_BACKEND_CUDA_BUFFERS_H

#include "daemon/backend/cuda/gpu.h"

MUST_CHECK bool buffer_register(struct backend_buffer *buffer, struct error *error);
void buffer_unregister(struct backend_buffer *buffer);

MUST_CHECK bool buffer_export(struct gpu *gpu, size_t bytes, struct backend_buffer *buffer, int *fd,
                              struct error *error);
void buffer_withdraw(struct gpu *gpu, struct backend_buffer *buffer);

static inline uint64_t buffer_address(struct buffer_ref ref) {
    return ref.buffer->address + ref.offset;
}

#endif

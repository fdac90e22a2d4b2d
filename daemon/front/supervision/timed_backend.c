#include "daemon/front/supervision/timed_backend.h"

static struct timed_backend *timed_of(const struct backend *backend) {
    return CONTAINER_OF(backend, struct timed_backend, backend);
}

/* Returns the real backend. */
static struct backend *begin(struct backend *backend, enum call_kind kind, uint64_t bytes) {
    struct timed_backend *timed = timed_of(backend);
    timed->calls[kind].bytes = bytes;
    timed->calls[kind].count++;
    return timed->real;
}

static bool end(struct backend *backend, enum call_kind kind, bool result) {
    timed_of(backend)->calls[kind].count++;
    return result;
}

static bool matrix_create(struct backend *backend, const struct backend_matrix_spec *spec,
                          struct backend_matrix **matrix, struct error *error) {
    struct backend *real =
        begin(backend, CALL_ON_MATRIX, (uint64_t)spec->n * spec->k * dtype_bytes(spec->dtype));
    return end(backend, CALL_ON_MATRIX, real->ops->matrix_create(real, spec, matrix, error));
}

static bool matrix_upload(struct backend *backend, struct backend_matrix *matrix, uint32_t first_row,
                          uint32_t rows, const void *weights, struct error *error) {
    struct backend *real = begin(backend, CALL_ON_MATRIX, 0);
    return end(backend, CALL_ON_MATRIX,
               real->ops->matrix_upload(real, matrix, first_row, rows, weights, error));
}

static bool matrix_plan(struct backend *backend, struct backend_matrix *matrix, struct error *error) {
    struct backend *real = begin(backend, CALL_ON_MATRIX, 0);
    return end(backend, CALL_ON_MATRIX, real->ops->matrix_plan(real, matrix, error));
}

static void matrix_destroy(struct backend *backend, struct backend_matrix *matrix) {
    struct backend *real = begin(backend, CALL_ON_MATRIX, 0);
    real->ops->matrix_destroy(real, matrix);
    end(backend, CALL_ON_MATRIX, true);
}

static bool host_register(struct backend *backend, struct backend_buffer *buffer, struct error *error) {
    struct backend *real = begin(backend, CALL_ON_BUFFER, buffer->bytes);
    return end(backend, CALL_ON_BUFFER, real->ops->host_register(real, buffer, error));
}

static void host_unregister(struct backend *backend, struct backend_buffer *buffer) {
    struct backend *real = begin(backend, CALL_ON_BUFFER, buffer->bytes);
    real->ops->host_unregister(real, buffer);
    end(backend, CALL_ON_BUFFER, true);
}

static bool device_alloc(struct backend *backend, size_t bytes, struct backend_buffer *buffer, int *fd,
                         struct error *error) {
    struct backend *real = begin(backend, CALL_ON_BUFFER, bytes);
    return end(backend, CALL_ON_BUFFER, real->ops->device_alloc(real, bytes, buffer, fd, error));
}

static void device_free(struct backend *backend, struct backend_buffer *buffer) {
    struct backend *real = begin(backend, CALL_ON_BUFFER, buffer->bytes);
    real->ops->device_free(real, buffer);
    end(backend, CALL_ON_BUFFER, true);
}

static uint64_t memory_bytes(const struct backend *backend) {
    const struct backend *real = timed_of(backend)->real;
    return real->ops->memory_bytes(real);
}

static void close_backend(struct backend *backend) {
    struct backend *real = timed_of(backend)->real;
    real->ops->close(real);
}

void timed_backend_init(struct timed_backend *timed, struct backend *real) {
    static const struct backend_ops ops = {
        .matrix_create = matrix_create,
        .matrix_upload = matrix_upload,
        .matrix_plan = matrix_plan,
        .matrix_destroy = matrix_destroy,
        .host_register = host_register,
        .host_unregister = host_unregister,
        .device_alloc = device_alloc,
        .device_free = device_free,
        .memory_bytes = memory_bytes,
        .close = close_backend,
    };
    *timed = (struct timed_backend){.backend = {.ops = &ops, .info = real->info}, .real = real};
}

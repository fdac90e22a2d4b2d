#include "daemon/core/probe.h"

#include <string.h>
#include <sys/mman.h>

#include "proto/arithmetic.h"

enum {
    PROBE_ROWS = 2,
    PROBE_N = 24,
    PROBE_K = 40,
    RESULT_ALIGNMENT = 256,
    BUFFER_STEP_BYTES = 64 * 1024,
    POISON = 0xff, /* in every byte, a NaN */
};

static bool reserve(struct internal_request *internal, struct backend *backend, size_t bytes,
                    struct error *error) {
    if (internal->buffer.host != NULL && bytes <= internal->buffer.bytes)
        return true;
    internal_request_release(internal, backend);
    bytes = round_up(bytes, BUFFER_STEP_BYTES);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        error_set(error, STATUS_OVERLOADED, "no memory for a checked product of %zu bytes", bytes);
        return false;
    }
    internal->buffer = (struct backend_buffer){.host = memory, .bytes = bytes};
    if (backend->ops->host_register(backend, &internal->buffer, error))
        return true;
    munmap(memory, bytes);
    internal->buffer = (struct backend_buffer){0};
    return false;
}

static void poison(struct internal_request *internal) {
    const struct request *request = &internal->request;
    memset((char *)internal->buffer.host + request->c.start.offset, POISON,
           request->rows * request->c_row_bytes);
}

bool internal_request_prepare(struct internal_request *internal, struct backend *backend,
                              struct matrix *matrix, enum dtype a_dtype, uint32_t rows, struct error *error) {
    size_t a_row_bytes = matrix->k * dtype_bytes(a_dtype);
    size_t c_row_bytes = matrix->n * sizeof(float);
    size_t c_offset = round_up(rows * a_row_bytes, RESULT_ALIGNMENT);
    if (!reserve(internal, backend, c_offset + rows * c_row_bytes, error))
        return false;
    internal->a = internal->buffer.host;
    internal->c = (const float *)internal->buffer.host + c_offset / sizeof(float);
    internal->request = (struct request){.matrix = matrix,
                                         .options = {.a_dtype = a_dtype, .out_dtype = DTYPE_F32},
                                         .rows = rows,
                                         .a_row_bytes = a_row_bytes,
                                         .c_row_bytes = c_row_bytes,
                                         .a = {.start = {&internal->buffer, 0}},
                                         .c = {.start = {&internal->buffer, c_offset}},
                                         .flow = &internal->flow,
                                         .internal = true};
    poison(internal);
    return true;
}

void internal_request_release(struct internal_request *internal, struct backend *backend) {
    struct backend_buffer buffer = internal->buffer;
    if (buffer.host == NULL)
        return;
    backend->ops->host_unregister(backend, &internal->buffer);
    munmap(buffer.host, buffer.bytes);
    internal->buffer = (struct backend_buffer){0};
}

/* Integers from -8 to 7. Round 0 gives the weights, and each later one its inputs. */
static void fill(uint32_t round, float *values, uint32_t count) {
    uint64_t state = round;
    for (uint32_t i = 0; i < count; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        values[i] = (float)(state >> 60) - 8;
    }
}

bool probe_open(struct probe *probe, struct backend *backend, struct error *error) {
    float values[PROBE_N * PROBE_K];
    uint16_t weights[COUNT_OF(values)];
    fill(0, values, COUNT_OF(values));
    dtype_narrow(DTYPE_F16, values, weights, COUNT_OF(values));

    struct matrix *matrix = &probe->matrix;
    struct backend_matrix_spec spec = {.n = PROBE_N, .k = PROBE_K, .dtype = DTYPE_F16};
    matrix->n = spec.n;
    matrix->k = spec.k;
    matrix->dtype = spec.dtype;
    struct backend_matrix *storage;
    if (!backend->ops->matrix_create(backend, &spec, &storage, error))
        return false;
    matrix->storage = storage;
    return backend->ops->matrix_upload(backend, storage, 0, PROBE_N, weights, error) &&
           backend->ops->matrix_plan(backend, storage, error) &&
           internal_request_prepare(&probe->internal, backend, matrix, DTYPE_F16, PROBE_ROWS, error);
}

void probe_close(struct probe *probe, struct backend *backend) {
    internal_request_release(&probe->internal, backend);
    if (probe->matrix.storage != NULL)
        backend->ops->matrix_destroy(backend, probe->matrix.storage);
}

struct request *probe_next(struct probe *probe) {
    float a[PROBE_ROWS * PROBE_K];
    fill(++probe->round, a, COUNT_OF(a));
    dtype_narrow(DTYPE_F16, a, probe->internal.a, COUNT_OF(a));
    poison(&probe->internal);
    return &probe->internal.request;
}

bool probe_verify(const struct probe *probe, struct error *error) {
    float a[PROBE_ROWS * PROBE_K];
    float b[PROBE_N * PROBE_K];
    fill(probe->round, a, COUNT_OF(a));
    fill(0, b, COUNT_OF(b));
    for (int row = 0; row < PROBE_ROWS; row++) {
        for (int column = 0; column < PROBE_N; column++) {
            float wanted = 0;
            for (int k = 0; k < PROBE_K; k++)
                wanted += a[row * PROBE_K + k] * b[column * PROBE_K + k];
            float got = probe->internal.c[row * PROBE_N + column];
            if (got != wanted)
                return error_set(error, STATUS_DEVICE_FAILED,
                                 "the checked product is wrong: C[%d,%d] must be %g, got %g", row, column,
                                 wanted, got);
        }
    }
    return true;
}

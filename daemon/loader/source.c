#include "daemon/loader/source.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "proto/arithmetic.h"
#include "proto/random_matrix.h"

enum { BAND_BYTES = 8 << 20, TILE_COLUMNS = 8 };

static bool read_random(struct source *source, uint32_t first_row, uint32_t rows, void *to,
                        struct error *error) {
    (void)error;
    for (size_t i = 0; i < rows; i++)
        random_matrix_row(source->seed, first_row + i, source->k, (float *)to + i * source->k);
    return true;
}

/* A client can rewrite its region at any time, so what is checked, hashed, saved and uploaded is this copy.
 */
void source_copy_payload(const struct source *source, uint64_t offset, size_t bytes, void *to) {
    const struct row_store *store = &source->put->rows;
    uint64_t chunk_bytes = store->chunks ? store->rows_per_chunk * source->put->row_bytes : UINT64_MAX;
    for (size_t done = 0, count = 0; done < bytes; done += count) {
        uint64_t at = offset + done;
        struct buffer_ref chunk = store->chunks ? store->chunks[at / chunk_bytes] : store->start;
        count = least(bytes - done, chunk_bytes - at % chunk_bytes);
        memcpy((char *)to + done, (const char *)chunk.buffer->host + chunk.offset + at % chunk_bytes, count);
    }
}

/* In the order in which they are stored. */
static bool read_values(const struct source *source, uint64_t first, size_t count, void *to,
                        struct error *error) {
    if (!source->put)
        return tensor_file_read(&source->file, first, count, to, error);
    size_t bytes = element_bytes(source->format.element);
    source_copy_payload(source, first * bytes, count * bytes, to);
    return true;
}

static bool read_by_rows(struct source *source, uint32_t first_row, uint32_t rows, void *to,
                         struct error *error) {
    return read_values(source, (uint64_t)first_row * source->k, (size_t)rows * source->k, to, error);
}

static bool load_band(struct source *source, uint32_t first_row, struct error *error) {
    uint32_t most_rows = (uint32_t)least(source->n, BAND_BYTES / source->row_bytes);
    if (!source->band)
        source->band = malloc(most_rows * source->row_bytes);
    if (!source->band)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    source->band_first_row = first_row;
    source->band_rows = (uint32_t)least(most_rows, source->n - first_row);
    if (source->band_rows == source->n)
        return read_by_rows(source, 0, source->n, source->band, error);
    size_t stripe_bytes = source->band_rows * element_bytes(source->format.element);
    for (uint64_t column = 0; column < source->k; column++) {
        if (!read_values(source, column * source->n + first_row, source->band_rows,
                         source->band + column * stripe_bytes, error))
            return false;
    }
    return true;
}

/* Inlined for each element size, so that the copies become single moves. */
__attribute__((always_inline)) static inline void transpose(const struct source *source, size_t band_row,
                                                            uint32_t rows, char *to, size_t bytes) {
    const char *from = source->band + band_row * bytes;
    size_t k = source->k;
    size_t pitch = source->band_rows;
    for (size_t tile = 0; tile < k; tile += TILE_COLUMNS) {
        size_t end = least(tile + TILE_COLUMNS, k);
        for (size_t row = 0; row < rows; row++) {
            for (size_t column = tile; column < end; column++)
                memcpy(to + (row * k + column) * bytes, from + (column * pitch + row) * bytes, bytes);
        }
    }
}

static bool read_by_columns(struct source *source, uint32_t first_row, uint32_t rows, void *to,
                            struct error *error) {
    size_t bytes = element_bytes(source->format.element);
    for (uint32_t done = 0; done < rows;) {
        uint32_t row = first_row + done;
        if (row - source->band_first_row >= source->band_rows && !load_band(source, row, error))
            return false;
        uint32_t band_row = row - source->band_first_row;
        uint32_t count = (uint32_t)least(rows - done, source->band_rows - band_row);
        char *place = (char *)to + done * source->row_bytes;
        if (bytes == sizeof(uint16_t))
            transpose(source, band_row, count, place, sizeof(uint16_t));
        else if (bytes == sizeof(float))
            transpose(source, band_row, count, place, sizeof(float));
        else
            transpose(source, band_row, count, place, sizeof(double));
        done += count;
    }
    return true;
}

static bool set_shape(struct source *source, uint64_t n, uint64_t k, struct error *error) {
    if (n == 0 || k == 0)
        return error_set(error, STATUS_SHAPE_MISMATCH,
                         "a matrix needs at least one row and column, got N=%" PRIu64 " and K=%" PRIu64, n,
                         k);
    if (n > MATRIX_N_MAX || k > MATRIX_K_MAX)
        return error_set(error, STATUS_TOO_LARGE,
                         "N=%" PRIu64 " and K=%" PRIu64
                         " are past the limits of %d and %d; check the layout, or "
                         "split the matrix",
                         n, k, MATRIX_N_MAX, MATRIX_K_MAX);
    source->n = (uint32_t)n;
    source->k = (uint32_t)k;
    source->row_bytes = k * element_bytes(source->format.element);
    return true;
}

static void set_dtype(struct source *source, enum dtype dtype) {
    enum dtype given = element_dtype(source->format.element);
    source->dtype = dtype;
    if (dtype == DTYPE_NONE)
        source->dtype = given == DTYPE_NONE ? DTYPE_F32 : given;
    if (given == DTYPE_NONE || (given != source->dtype && source->dtype != DTYPE_F32))
        source->narrowed_from = element_name(source->format.element);
}

/* A pointwise convolution's [N,K,1] or [N,K,1,1] is a matrix as it stands. */
static bool check_rank(const struct stored_tensor *tensor, struct error *error) {
    uint64_t kernel_values = 1;
    for (uint32_t i = 2; i < tensor->rank; i++)
        kernel_values *= tensor->shape[i];
    if (tensor->rank >= 2 && kernel_values == 1)
        return true;
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    (void)stored_tensor_shape_text(tensor, shape);
    if (tensor->rank < 2)
        return error_set(error, STATUS_BAD_REQUEST,
                         "a matrix must be 2-D, and this has shape %s; reshape it to [N,K]", shape);
    return error_set(
        error, STATUS_BAD_REQUEST,
        "a matrix must be 2-D, and this has shape %s; if it is a convolution's, save it reshaped to [%" PRIu64
        ",%" PRIu64
        "] and send unfolded patches as the rows, and if it is a stack of matrices, save each by itself",
        shape, tensor->shape[0], tensor->shape[1] * kernel_values);
}

static bool describe_file(const struct matrix_entry *entry, struct source *source, struct error *error) {
    const struct stored_tensor *tensor = &source->file.tensor;
    if (!check_rank(tensor, error))
        return false;
    if (tensor->element > ELEMENT_F64)
        return error_set(
            error, STATUS_BAD_REQUEST,
            "weights must be f16, bf16, f32 or f64, and these are %s; dequantise them if they are "
            "quantised, or else save them after astype(numpy.float32)",
            element_name(tensor->element));
    source->format = *tensor;
    (void)snprintf(source->file_origin, sizeof source->file_origin, "%s%s%.200s", source->file.path,
                   entry->tensor ? ":" : "", entry->tensor ? entry->tensor : "");
    source->origin = source->file_origin;
    source->transposed = entry->transposed;
    source->read = entry->transposed != tensor->fortran_order ? read_by_columns : read_by_rows;
    set_dtype(source, entry->dtype);
    return set_shape(source, tensor->shape[entry->transposed], tensor->shape[!entry->transposed], error);
}

bool source_open_entry(const struct matrix_entry *entry, struct input_files *files, struct progress *progress,
                       struct source *source, struct error *error) {
    *source = (struct source){0};
    if (!entry->file) {
        source->format.element = ELEMENT_F32;
        source->dtype = entry->dtype == DTYPE_NONE ? DTYPE_F16 : entry->dtype;
        source->origin = "the random generator";
        source->read = read_random;
        source->seed = entry->random_seed;
        return set_shape(source, entry->random_n, entry->random_k, error);
    }
    struct tensor_query query = {entry->file, entry->tensor, 2, entry->dtype == DTYPE_BF16};
    return tensor_file_open(&query, files, progress, &source->file, error) &&
           (describe_file(entry, source, error) || error_prefix(error, "%s: ", source->file.path));
}

bool source_open_put(const struct load_put *put, enum dtype dtype, struct source *source,
                     struct error *error) {
    *source = (struct source){.origin = "a put",
                              .transposed = put->transposed,
                              .read = put->transposed ? read_by_columns : read_by_rows,
                              .put = put};
    if (!dtype_goes_with(put->dtype, dtype))
        return error_set(error, STATUS_DTYPE_MISMATCH, "B must be %s or f32, got %s", dtype_name(dtype),
                         dtype_name(put->dtype));
    source->format.element = element_of_dtype(put->dtype);
    set_dtype(source, dtype);
    return set_shape(source, put->n, put->k, error) &&
           (put->rows.chunks || put->rows.start.buffer->host ||
            error_set(error, STATUS_BAD_REQUEST,
                      "put takes its weights from host memory, not from a device region"));
}

bool source_hash(const struct source *source, struct progress *progress, uint64_t *hash,
                 struct error *error) {
    const struct stored_tensor *tensor = &source->format;
    uint64_t values = source->seed;
    if (source->read != read_random &&
        !tensor_file_hash(source->file.fd, tensor->data_offset, tensor->data_bytes, progress, &values, error))
        return error_prefix(error, "%s: ", source->file.path);
    char text[128];
    int bytes =
        snprintf(text, sizeof text, "%s %d %d %u %u %" PRIx64, element_name(tensor->element),
                 tensor->big_endian, tensor->fortran_order, source->transposed ? source->k : source->n,
                 source->transposed ? source->n : source->k, values);
    *hash = XXH3_64bits(text, (size_t)bytes) | 1;
    return true;
}

void source_close(struct source *source) {
    free(source->band);
    source->band = NULL;
}

#include "daemon/loader/vectors.h"

#include <stdlib.h>

#include "proto/vector_value.h"

enum { STEP_VALUES = 4096 };

/* [1,N] and [N,1] are vectors too. */
static bool has_length(const struct stored_tensor *tensor, uint32_t length) {
    bool found = length == 1;
    for (uint32_t i = 0; i < tensor->rank; i++)
        found |= tensor->shape[i] == length;
    return found && tensor->data_bytes == length * element_bytes(tensor->element);
}

static bool check_length(const struct tensor_file *file, const struct source *source, struct error *error) {
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    return has_length(&file->tensor, source->n) ||
           error_set(error, STATUS_BAD_REQUEST, "%s: it must have N=%u values, and has shape %s%s",
                     file->path, source->n, stored_tensor_shape_text(&file->tensor, shape),
                     has_length(&file->tensor, source->k) ? "; that is K, so check the matrix's \"layout\""
                                                          : "");
}

static bool read_values(const struct tensor_file *file, uint32_t n, struct worker *worker, float *to,
                        size_t stride, struct error *error) {
    char raw[STEP_VALUES * sizeof(double)];
    size_t bytes = element_bytes(file->tensor.element);
    for (size_t first = 0; first < n; first += STEP_VALUES) {
        size_t count = n - first < STEP_VALUES ? n - first : STEP_VALUES;
        if (!worker_step(worker, error) || !tensor_file_read(file, first, count, raw, error))
            return false;
        for (size_t i = 0; i < count; i++) {
            double value = stored_tensor_value(&file->tensor, raw + i * bytes);
            const char *fault = vector_value_fault(value, file->tensor.element);
            if (fault != NULL)
                return error_set(error, STATUS_BAD_REQUEST, "%s: the value at %zu is %.12g, which %s",
                                 file->path, first + i, value, fault);
            to[(first + i) * stride] = (float)value;
        }
    }
    return true;
}

bool vectors_read(const struct matrix_entry *entry, const struct source *source, struct stamps *stamps,
                  struct worker *worker, float **table, struct error *error) {
    *table = NULL;
    if (entry->vector_count == 0)
        return true;
    *table = calloc((size_t)source->n * entry->vector_count, sizeof **table);
    if (!*table)
        return error_set(error, STATUS_OVERLOADED, "out of memory for its vectors");
    for (uint32_t i = 0; i < entry->vector_count; i++) {
        const struct vector_entry *vector = &entry->vectors[i];
        struct tensor_query query = {vector->file, vector->tensor, 1, entry->dtype == DTYPE_BF16};
        struct tensor_file file;
        bool ok = tensor_file_open(&query, stamps, worker, &file, error) &&
                  check_length(&file, source, error) &&
                  read_values(&file, source->n, worker, *table + i, entry->vector_count, error);
        if (!ok)
            return error_prefix(error, "vector \"%s\": ", vector->name);
    }
    return true;
}

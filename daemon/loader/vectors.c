#include "daemon/loader/vectors.h"

#include <stdlib.h>
#include <string.h>

#include "proto/arithmetic.h"
#include "proto/message.h"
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

static bool read_values(const struct tensor_file *file, uint32_t n, struct progress *progress, float *to,
                        size_t stride, struct error *error) {
    char raw[STEP_VALUES * sizeof(double)];
    size_t bytes = element_bytes(file->tensor.element);
    for (size_t first = 0; first < n; first += STEP_VALUES) {
        size_t count = n - first < STEP_VALUES ? n - first : STEP_VALUES;
        if (!progress_step(progress, error) || !tensor_file_read(file, first, count, raw, error))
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

bool vectors_allocate(const struct matrix_entry *entry, const struct source *source, float **vectors,
                      struct error *error) {
    *vectors =
        entry->vector_count > 0 ? calloc((size_t)source->n * entry->vector_count, sizeof **vectors) : NULL;
    return *vectors || entry->vector_count == 0 ||
           error_set(error, STATUS_OVERLOADED, "out of memory for its vectors");
}

bool vectors_read(const struct tensor_query *query, struct input_files *files, const struct source *source,
                  struct progress *progress, float *to, size_t stride, struct error *error) {
    struct tensor_file file;
    return tensor_file_open(query, files, progress, &file, error) && check_length(&file, source, error) &&
           read_values(&file, source->n, progress, to, stride, error);
}

/* Its place among the put's vectors, or their count. */
static uint32_t find_name(const struct frame_names *names, const char *wanted) {
    uint32_t place = 0;
    for (const char *name = names->text; place < names->count && strcmp(name, wanted) != 0; place++)
        name += strlen(name) + 1;
    return place;
}

static bool refuse_names(const struct matrix_entry *entry, const struct frame_names *names,
                         struct error *error) {
    struct message_list wanted = {0};
    struct message_list given = {0};
    for (uint32_t i = 0; i < entry->vector_count; i++)
        message_list_add(&wanted, "\"%s\"", entry->vectors[i].name);
    for (const char *name = names->text; given.count < names->count; name += strlen(name) + 1)
        message_list_add(&given, "\"%s\"", name);
    return error_set(error, STATUS_BAD_REQUEST,
                     "a put must give the values of all its vectors (%s) in \"vectors\", even if they are "
                     "unchanged, and this one gives %s",
                     wanted.count > 0 ? message_list_text(&wanted) : "it has none",
                     given.count > 0 ? message_list_text(&given) : "none");
}

static bool copy_values(const struct source *source, uint64_t offset, float *to, size_t stride,
                        struct error *error) {
    float values[STEP_VALUES];
    for (size_t first = 0; first < source->n; first += STEP_VALUES) {
        size_t count = least(source->n - first, STEP_VALUES);
        source_copy_payload(source, offset + first * sizeof(float), count * sizeof(float), values);
        for (size_t i = 0; i < count; i++) {
            const char *fault = vector_value_fault(values[i], ELEMENT_F32);
            if (fault != NULL)
                return error_set(error, STATUS_BAD_REQUEST, "the value at %zu is %g, which %s", first + i,
                                 values[i], fault);
            to[(first + i) * stride] = values[i];
        }
    }
    return true;
}

bool vectors_from_put(const struct matrix_entry *entry, const struct source *source, float *vectors,
                      struct error *error) {
    const struct frame_names *names = &source->put->vectors;
    if (names->count != entry->vector_count)
        return refuse_names(entry, names, error);
    for (uint32_t i = 0; i < entry->vector_count; i++) {
        uint32_t place = find_name(names, entry->vectors[i].name);
        if (place == names->count)
            return refuse_names(entry, names, error);
        uint64_t offset = source->n * (source->row_bytes + place * sizeof(float));
        if (!copy_values(source, offset, vectors + i, entry->vector_count, error))
            return error_prefix(error, "vector \"%s\": ", entry->vectors[i].name);
    }
    return true;
}

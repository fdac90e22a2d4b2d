#include "proto/safetensors.h"

#include <inttypes.h>
#include <string.h>

#include "proto/message.h"

static const char *const type_names[] = {
    [ELEMENT_F16] = "F16", [ELEMENT_BF16] = "BF16", [ELEMENT_F32] = "F32", [ELEMENT_F64] = "F64"};

static uint64_t json_length(const void *bytes) {
    uint64_t length = 0;
    memcpy(&length, bytes, sizeof length);
    return length;
}

/* The format has no signature, but no text and no other common format starts with a small length and a brace.
 */
const char *safetensors_type_name(enum element element) {
    return type_names[element];
}

bool safetensors_has_magic(const void *bytes, size_t size) {
    return size > SAFETENSORS_LENGTH_BYTES && ((const char *)bytes)[SAFETENSORS_LENGTH_BYTES] == '{' &&
           json_length(bytes) <= UINT32_MAX;
}

static bool cut_short(struct error *error, const char *part, uint64_t end, uint64_t file_bytes) {
    return error_set(error, STATUS_BAD_REQUEST,
                     "it is cut short: it has %" PRIu64 " bytes, and %s ends at %" PRIu64
                     "; copy or download it again",
                     file_bytes, part, end);
}

bool safetensors_header_bytes(const void *bytes, size_t size, uint64_t file_bytes, size_t *header_bytes,
                              struct error *error) {
    if (!safetensors_has_magic(bytes, size))
        return error_set(error, STATUS_BAD_REQUEST, "it is not safetensors");
    uint64_t length = json_length(bytes);
    if (length > SAFETENSORS_HEADER_BYTES_MAX)
        return error_set(error, STATUS_BAD_REQUEST,
                         "its header claims %" PRIu64 " bytes, over the format's limit of %d; save it again",
                         length, SAFETENSORS_HEADER_BYTES_MAX);
    *header_bytes = SAFETENSORS_LENGTH_BYTES + length;
    return *header_bytes <= file_bytes || cut_short(error, "its header", *header_bytes, file_bytes);
}

bool safetensors_check_json(const char *text, size_t size, struct error *error) {
    size_t values = 0;
    bool in_string = false;
    for (size_t i = 0; i < size; i++) {
        if (text[i] == '"')
            in_string = !in_string;
        else if (in_string)
            i += text[i] == '\\';
        else
            values += text[i] == ',' || text[i] == '[' || text[i] == '{';
    }
    return values <= SAFETENSORS_JSON_VALUES_MAX ||
           error_set(error, STATUS_BAD_REQUEST,
                     "its JSON has %zu values, over the limit of %d; save the matrix to a file of its own",
                     values, SAFETENSORS_JSON_VALUES_MAX);
}

bool safetensors_parse(const void *bytes, size_t size, uint64_t file_bytes, struct safetensors *file,
                       struct error *error) {
    *file = (struct safetensors){0};
    size_t header_bytes = 0;
    if (!safetensors_header_bytes(bytes, size, file_bytes, &header_bytes, error))
        return false;
    if (header_bytes > size)
        return cut_short(error, "its header", header_bytes, size);
    const char *text = (const char *)bytes + SAFETENSORS_LENGTH_BYTES;
    size_t text_bytes = header_bytes - SAFETENSORS_LENGTH_BYTES;
    if (!safetensors_check_json(text, text_bytes, error))
        return false;
    json_error_t problem;
    file->tensors = json_loadb(text, text_bytes, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
    if (!file->tensors)
        return error_set(error, STATUS_BAD_REQUEST,
                         "its safetensors header is damaged at byte %d: %s; copy or download it again",
                         problem.position + SAFETENSORS_LENGTH_BYTES, problem.text);
    file->metadata = json_incref(json_object_get(file->tensors, "__metadata__"));
    (void)json_object_del(file->tensors, "__metadata__");
    file->data_offset = header_bytes;
    file->data_bytes = file_bytes - header_bytes;
    return true;
}

void safetensors_free(struct safetensors *file) {
    json_decref(file->tensors);
    json_decref(file->metadata);
    *file = (struct safetensors){0};
}

static bool read_count(const json_t *array, size_t index, uint64_t *count) {
    const json_t *value = json_array_get(array, index);
    *count = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static bool read_shape(const json_t *entry, struct stored_tensor *tensor) {
    const json_t *shape = json_object_get(entry, "shape");
    if (!json_is_array(shape) || json_array_size(shape) > TENSOR_RANK_MAX)
        return false;
    tensor->rank = (uint32_t)json_array_size(shape);
    for (uint32_t i = 0; i < tensor->rank; i++) {
        if (!read_count(shape, i, &tensor->shape[i]))
            return false;
    }
    return true;
}

static bool read_element(const char *type, enum element *element) {
    for (size_t i = 0; i < COUNT_OF(type_names); i++) {
        if (strcmp(type, type_names[i]) == 0) {
            *element = (enum element)i;
            return true;
        }
    }
    return false;
}

static bool read_entry(const struct safetensors *file, const char *name, struct stored_tensor *tensor,
                       struct error *error) {
    const json_t *entry = json_object_get(file->tensors, name);
    const json_t *offsets = json_object_get(entry, "data_offsets");
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    uint64_t begin = 0;
    uint64_t end = 0;
    *tensor = (struct stored_tensor){0};
    if (!type || !read_shape(entry, tensor) || json_array_size(offsets) != 2 ||
        !read_count(offsets, 0, &begin) || !read_count(offsets, 1, &end) || end < begin)
        return error_set(error, STATUS_BAD_REQUEST,
                         "tensor \"%.200s\" lacks a valid dtype, shape or data_offsets; save the file again",
                         name);
    if (!read_element(type, &tensor->element))
        return error_set(error, STATUS_BAD_REQUEST,
                         "tensor \"%.200s\" is %.32s, not F16, BF16, F32 or F64; if the model is quantised, "
                         "use its original weights or dequantise them",
                         name, type);
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    if (!stored_tensor_measure(tensor) || tensor->data_bytes != end - begin)
        return error_set(error, STATUS_BAD_REQUEST,
                         "tensor \"%.200s\" has %" PRIu64
                         " bytes, which is not %s of %s; save the file again",
                         name, end - begin, stored_tensor_shape_text(tensor, shape), type);
    if (end > file->data_bytes)
        return cut_short(error, "the tensor", file->data_offset + end, file->data_offset + file->data_bytes);
    tensor->data_offset = file->data_offset + begin;
    return true;
}

/* Dimensions of 1 may follow a matrix's, as in a pointwise convolution. */
static bool has_rank(const struct stored_tensor *tensor, uint32_t rank) {
    uint32_t used = tensor->rank;
    while (rank == 2 && used > rank && tensor->shape[used - 1] == 1)
        used--;
    return used == rank;
}

bool safetensors_find(const struct safetensors *file, const char *name, uint32_t rank,
                      struct stored_tensor *tensor, struct error *error) {
    if (name && json_object_get(file->tensors, name))
        return read_entry(file, name, tensor, error);

    struct message_list candidates = {0};
    struct nearest nearest = {.word = name ? name : ""};
    const char *key = NULL;
    json_t *entry = NULL;
    json_object_foreach(file->tensors, key, entry) {
        char shape[TENSOR_SHAPE_TEXT_BYTES];
        if (read_shape(entry, tensor) && has_rank(tensor, rank)) {
            message_list_add(&candidates, "%s %s", key, stored_tensor_shape_text(tensor, shape));
            nearest_offer(&nearest, key);
        }
    }
    if (candidates.count == 0)
        return error_set(error, STATUS_BAD_REQUEST, "it has no tensor \"%.200s\", and no %u-D tensor at all",
                         nearest.word, rank);
    if (name)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it has no tensor \"%.200s\" (the nearest is \"%.200s\"); its %u-D tensors are %s",
                         name, nearest.name, rank, message_list_text(&candidates));
    if (candidates.count > 1)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it has several %u-D tensors, so name one with \"tensor\" or as FILE:TENSOR: %s",
                         rank, message_list_text(&candidates));
    return read_entry(file, nearest.name, tensor, error);
}

/* An index comes with a download, so it may name no file outside its own folder. */
static bool stays_in_folder(const char *shard) {
    return shard[0] != '\0' && shard[0] != '/' && strncmp(shard, "../", 3) != 0 && !strstr(shard, "/../");
}

static const char *only_shard(json_t *map) {
    const json_t *first = json_object_iter_value(json_object_iter(map));
    const char *key = NULL;
    json_t *shard = NULL;
    json_object_foreach(map, key, shard) {
        if (!json_equal(first, shard))
            return NULL;
    }
    return json_string_value(first);
}

static bool no_shard(json_t *map, const char *name, struct error *error) {
    struct message_list names = {0};
    struct nearest nearest = {.word = name ? name : ""};
    const char *key = NULL;
    json_t *shard = NULL;
    json_object_foreach(map, key, shard) {
        message_list_add(&names, "%s", key);
        nearest_offer(&nearest, key);
    }
    if (!name)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it lists several tensors, so name one with \"tensor\" or as FILE:TENSOR: %s",
                         message_list_text(&names));
    return error_set(error, STATUS_BAD_REQUEST,
                     "it gives no file for tensor \"%.200s\" (the nearest is \"%.200s\"); its tensors are %s",
                     name, nearest.name, message_list_text(&names));
}

bool safetensors_find_shard(const json_t *index, const char *name, const char **shard, struct error *error) {
    json_t *map = json_object_get(index, "weight_map");
    if (json_object_size(map) == 0)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it is JSON with no \"weight_map\", such as a model's config or a server's error; "
                         "name a .safetensors, .safetensors.index.json or .npy file");
    *shard = name ? json_string_value(json_object_get(map, name)) : only_shard(map);
    if (!*shard)
        return no_shard(map, name, error);
    if (!stays_in_folder(*shard))
        return error_set(error, STATUS_BAD_REQUEST,
                         "it names the shard \"%.200s\", outside its own folder; name that file directly",
                         *shard);
    return true;
}

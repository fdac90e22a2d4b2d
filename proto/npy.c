#include "proto/npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "proto/file_kind.h"
#include "proto/safetensors.h"

enum { MAGIC_BYTES = 6, VERSION_1_PREFIX_BYTES = 10, PREFIX_BYTES = 12, ALIGNMENT = 64, WORD_BYTES = 32 };
static const char magic[] = "\x93NUMPY";

static const char *const type_codes[ELEMENT_COUNT] = {
    [ELEMENT_F16] = "f2", [ELEMENT_F32] = "f4", [ELEMENT_F64] = "f8", [ELEMENT_VOID16] = "V2",
    [ELEMENT_I8] = "i1",  [ELEMENT_I16] = "i2", [ELEMENT_I32] = "i4", [ELEMENT_I64] = "i8",
    [ELEMENT_U8] = "u1",  [ELEMENT_U16] = "u2", [ELEMENT_U32] = "u4", [ELEMENT_U64] = "u8",
};

/* The unread part of the header, which is a Python dict literal. */
struct cursor {
    const char *at, *end;
};

static void skip_spaces(struct cursor *cursor) {
    while (cursor->at < cursor->end && isspace((unsigned char)*cursor->at))
        cursor->at++;
}

static bool take(struct cursor *cursor, const char *token) {
    skip_spaces(cursor);
    size_t bytes = strlen(token);
    if ((size_t)(cursor->end - cursor->at) < bytes || memcmp(cursor->at, token, bytes) != 0)
        return false;
    cursor->at += bytes;
    return true;
}

static bool take_string(struct cursor *cursor, char word[WORD_BYTES]) {
    if (!take(cursor, "'") && !take(cursor, "\""))
        return false;
    const char *close = memchr(cursor->at, cursor->at[-1], (size_t)(cursor->end - cursor->at));
    if (!close || close - cursor->at >= WORD_BYTES)
        return false;
    memcpy(word, cursor->at, (size_t)(close - cursor->at));
    word[close - cursor->at] = '\0';
    cursor->at = close + 1;
    return true;
}

static bool take_count(struct cursor *cursor, uint64_t *count) {
    skip_spaces(cursor);
    const char *first = cursor->at;
    for (*count = 0; cursor->at < cursor->end && isdigit((unsigned char)*cursor->at); cursor->at++) {
        if (__builtin_mul_overflow(*count, 10, count) ||
            __builtin_add_overflow(*count, *cursor->at - '0', count))
            return false;
    }
    if (cursor->at == first)
        return false;
    (void)take(cursor, "L"); /* Python 2 marked long integers */
    return true;
}

static bool damaged(struct error *error, const char *wanted) {
    return error_set(error, STATUS_BAD_REQUEST, "its .npy header is damaged: expected %s; save it again",
                     wanted);
}

static bool parse_descr(struct cursor *cursor, struct stored_tensor *tensor, struct error *error) {
    char descr[WORD_BYTES] = "";
    if (take(cursor, "["))
        return error_set(error, STATUS_BAD_REQUEST,
                         "it holds records with named fields; save one field as a plain array of floats");
    if (!take_string(cursor, descr))
        return damaged(error, "a type after 'descr'");
    const char *code = descr[0] && strchr("<>|=", descr[0]) ? descr + 1 : descr;
    if (code[0] == 'O')
        return error_set(error, STATUS_BAD_REQUEST,
                         "it holds Python objects as a pickle, which can run code and is never loaded; "
                         "save a plain array of floats, not a dict or a ragged list");
    tensor->big_endian = descr[0] == '>';
    for (int i = 0; i < ELEMENT_COUNT; i++) {
        if (type_codes[i] && strcmp(code, type_codes[i]) == 0) {
            tensor->element = (enum element)i;
            return true;
        }
    }
    return error_set(error, STATUS_BAD_REQUEST,
                     "its dtype '%s' is not one of real numbers in 64 bits or fewer; "
                     "save it after astype(numpy.float32)",
                     descr);
}

static bool parse_order(struct cursor *cursor, struct stored_tensor *tensor, struct error *error) {
    tensor->fortran_order = take(cursor, "True");
    return tensor->fortran_order || take(cursor, "False") ||
           damaged(error, "True or False after 'fortran_order'");
}

static bool parse_shape(struct cursor *cursor, struct stored_tensor *tensor, struct error *error) {
    if (!take(cursor, "("))
        return damaged(error, "a tuple after 'shape'");
    while (!take(cursor, ")")) {
        if (tensor->rank == TENSOR_RANK_MAX)
            return error_set(error, STATUS_BAD_REQUEST, "it has over %d dimensions; reshape it to two",
                             TENSOR_RANK_MAX);
        if (!take_count(cursor, &tensor->shape[tensor->rank++]))
            return damaged(error, "a count in 'shape'");
        if (!take(cursor, ","))
            return take(cursor, ")") || damaged(error, "a comma or the end of 'shape'");
    }
    return true;
}

static const struct {
    const char *key;
    bool (*parse)(struct cursor *, struct stored_tensor *, struct error *);
} fields[] = {{"descr", parse_descr}, {"fortran_order", parse_order}, {"shape", parse_shape}};

static bool parse_dict(struct cursor *cursor, struct stored_tensor *tensor, struct error *error) {
    if (!take(cursor, "{"))
        return damaged(error, "a dict");
    bool seen[COUNT_OF(fields)] = {false};
    for (size_t count = 0; count < COUNT_OF(fields); count++) {
        char key[WORD_BYTES] = "";
        bool has_key = (count == 0 || take(cursor, ",")) && take_string(cursor, key) && take(cursor, ":");
        size_t i = 0;
        while (i < COUNT_OF(fields) && strcmp(key, fields[i].key) != 0)
            i++;
        if (!has_key || i == COUNT_OF(fields) || seen[i])
            return damaged(error, "'descr', 'fortran_order' and 'shape', once each");
        seen[i] = true;
        if (!fields[i].parse(cursor, tensor, error))
            return false;
    }
    (void)take(cursor, ",");
    return take(cursor, "}") || damaged(error, "the end of the dict");
}

bool npy_has_magic(const void *bytes, size_t size) {
    return size >= MAGIC_BYTES && memcmp(bytes, magic, MAGIC_BYTES) == 0;
}

static bool cut_short(struct error *error, uint64_t file_bytes, uint64_t wanted_bytes) {
    return error_set(error, STATUS_BAD_REQUEST,
                     "it is cut short: it has %" PRIu64 " bytes and needs %" PRIu64
                     "; copy or download it again",
                     file_bytes, wanted_bytes);
}

/* Finds the dict, and so the start of the values. */
static bool parse_prefix(const unsigned char *bytes, size_t size, struct cursor *cursor,
                         struct error *error) {
    if (size < PREFIX_BYTES)
        return cut_short(error, size, ALIGNMENT);
    unsigned version = bytes[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it is .npy version %u, and only 1 to 3 are known; save it again with numpy.save",
                         version);
    size_t prefix_bytes = version == 1 ? VERSION_1_PREFIX_BYTES : PREFIX_BYTES;
    uint32_t dict_bytes = 0;
    memcpy(&dict_bytes, bytes + MAGIC_BYTES + 2, prefix_bytes - MAGIC_BYTES - 2);
    uint64_t header_bytes = (uint64_t)prefix_bytes + dict_bytes;
    if (header_bytes > NPY_HEADER_BYTES_MAX)
        return error_set(error, STATUS_BAD_REQUEST,
                         "its .npy header claims %" PRIu64 " bytes, over the limit of %d; save it again",
                         header_bytes, NPY_HEADER_BYTES_MAX);
    if (header_bytes > size)
        return cut_short(error, size, header_bytes);
    *cursor = (struct cursor){(const char *)bytes + prefix_bytes, (const char *)bytes + header_bytes};
    return true;
}

bool npy_parse(const void *bytes, size_t size, uint64_t file_bytes, struct stored_tensor *tensor,
               struct error *error) {
    *tensor = (struct stored_tensor){0};
    if (safetensors_has_magic(bytes, size))
        return error_set(error, STATUS_BAD_REQUEST,
                         "it is safetensors, not .npy; save the tensor with numpy.save");
    if (!npy_has_magic(bytes, size))
        return error_set(error, STATUS_BAD_REQUEST, "it is not .npy: it is %s",
                         file_kind_explain(bytes, size));
    struct cursor cursor = {0};
    if (!parse_prefix(bytes, size, &cursor, error) || !parse_dict(&cursor, tensor, error))
        return false;

    tensor->data_offset = (uint64_t)(cursor.end - (const char *)bytes);
    uint64_t end = 0;
    if (!stored_tensor_measure(tensor) ||
        __builtin_add_overflow(tensor->data_offset, tensor->data_bytes, &end))
        return damaged(error, "a shape of under 2^64 bytes");
    if (end > file_bytes)
        return cut_short(error, file_bytes, end);
    if (end < file_bytes)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it has %" PRIu64 " bytes after its array, as when several arrays are saved or "
                         "appended to one file; save one array to a file of its own",
                         file_bytes - end);
    return true;
}

size_t npy_format_header(const struct stored_tensor *tensor, char header[NPY_WRITTEN_HEADER_BYTES]) {
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    int shape_bytes = (int)strlen(stored_tensor_shape_text(tensor, shape));
    const char *code = type_codes[tensor->element == ELEMENT_BF16 ? ELEMENT_VOID16 : tensor->element];
    size_t used = VERSION_1_PREFIX_BYTES;
    used += (size_t)snprintf(header + used, NPY_WRITTEN_HEADER_BYTES - used,
                             "{'descr': '<%s', 'fortran_order': False, 'shape': (%.*s%s), }", code,
                             shape_bytes - 2, shape + 1, tensor->rank == 1 ? "," : "");
    size_t total = (used / ALIGNMENT + 1) * ALIGNMENT;
    memset(header + used, ' ', total - used);
    header[total - 1] = '\n';

    uint16_t dict_bytes = (uint16_t)(total - VERSION_1_PREFIX_BYTES);
    memcpy(header, magic, MAGIC_BYTES);
    header[MAGIC_BYTES] = 1;
    header[MAGIC_BYTES + 1] = 0;
    memcpy(header + MAGIC_BYTES + 2, &dict_bytes, sizeof dict_bytes);
    return total;
}

#include "daemon/support/matrix_entry.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/support/file.h"
#include "daemon/support/json_text.h"
#include "proto/message.h"
#include "proto/utf8.h"

static const char *text_of(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

/* Unchecked, because a path need not be UTF-8. */
static bool set_text(json_t *object, const char *key, const char *text, struct error *error) {
    return json_object_set_new_nocheck(object, key, json_string_nocheck(text)) == 0 ||
           error_set(error, STATUS_OVERLOADED, "out of memory");
}

static bool resolve_path(json_t *object, const char *key, const char *folder, struct error *error) {
    char path[PATH_MAX];
    return !text_of(object, key) ||
           (file_resolve(folder, text_of(object, key), path, error) && set_text(object, key, path, error));
}

static bool is_utf8(const char *text) {
    return text[utf8_valid_bytes(text)] == '\0';
}

static bool check_name(const char *name, struct error *error) {
    bool plain = name[0] != '\0' && strlen(name) <= MATRIX_NAME_MAX && is_utf8(name);
    for (const char *at = name; plain && *at; at++)
        plain = !iscntrl((unsigned char)*at) && *at != '/';
    return plain || error_set(error, STATUS_BAD_REQUEST,
                              "a name must be 1 to %d bytes of UTF-8, with no slash or control character",
                              MATRIX_NAME_MAX);
}

static const struct matrix_key *find_key(const char *key, struct error *error) {
    struct nearest nearest = {.word = key};
    struct message_list keys = {0};
    for (size_t i = 0; i < matrix_key_count; i++) {
        if (strcmp(key, matrix_keys[i].key) == 0)
            return &matrix_keys[i];
    }
    for (size_t i = 0; i < matrix_key_count; i++) {
        nearest_offer(&nearest, matrix_keys[i].key);
        message_list_add(&keys, "%s", matrix_keys[i].key);
    }
    error_set(error, STATUS_BAD_REQUEST, "unknown key \"%.100s\"; the nearest is \"%s\" (a matrix takes %s)",
              key, nearest.name, message_list_text(&keys));
    return NULL;
}

static bool check_types(json_t *json, struct error *error) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(json, key, value) {
        const struct matrix_key *row = find_key(key, error);
        if (!row)
            return false;
        bool fits = row->type == MATRIX_KEY_OBJECT ? json_is_object(value) : json_is_string(value);
        if (row->type == MATRIX_KEY_BOOLEAN)
            fits = json_is_boolean(value);
        if (!fits && !json_is_null(value))
            return error_set(error, STATUS_BAD_REQUEST, "%s must be %s, not %s", key, row->values,
                             json_text_kind(value));
    }
    return true;
}

static bool take_count(const char **text, uint64_t *count) {
    if (!isdigit((unsigned char)**text))
        return false;
    char *rest = NULL;
    errno = 0;
    *count = strtoull(*text, &rest, 10);
    *text = rest;
    return errno == 0;
}

static bool take_one_of(const char **text, const char *marks) {
    bool found = **text != '\0' && strchr(marks, **text);
    *text += found;
    return found;
}

static bool read_random(const char *text, struct matrix_entry *entry, struct error *error) {
    const char *at = text;
    uint64_t n = 0;
    uint64_t k = 0;
    if (!take_count(&at, &n) || !take_one_of(&at, "xX") || !take_count(&at, &k) ||
        (take_one_of(&at, ":") && !take_count(&at, &entry->random_seed)) || *at != '\0' || n < 1 ||
        n > MATRIX_N_MAX || k < 1 || k > MATRIX_K_MAX)
        return error_set(error, STATUS_BAD_REQUEST,
                         "random must be NxK, such as 2048x4096, with N from 1 to %d and K from 1 to %d, "
                         "not \"%.100s\"",
                         MATRIX_N_MAX, MATRIX_K_MAX, text);
    entry->random_n = (uint32_t)n;
    entry->random_k = (uint32_t)k;
    return true;
}

static bool read_origin(struct matrix_entry *entry, struct error *error) {
    const char *random = text_of(entry->json, "random");
    const char *layout = text_of(entry->json, "layout");
    entry->file = text_of(entry->json, "file");
    entry->tensor = text_of(entry->json, "tensor");
    entry->transposed = layout && strcmp(layout, "kn") == 0;
    if (layout && !entry->transposed && strcmp(layout, "nk") != 0)
        return error_set(error, STATUS_BAD_REQUEST, "layout must be nk or kn, not \"%.100s\"", layout);
    if (!entry->file == !random)
        return error_set(error, STATUS_BAD_REQUEST, "it needs exactly one of \"file\" and \"random\"");
    if (random && (entry->tensor || entry->transposed))
        return error_set(error, STATUS_BAD_REQUEST,
                         "\"tensor\" and \"layout\" go with \"file\", not \"random\"");
    return !random || read_random(random, entry, error);
}

static bool read_vector(json_t *json, const char *folder, struct vector_entry *vector, struct error *error) {
    const char *key = NULL;
    json_t *value = NULL;
    if (json_object_size(json) == 0)
        return error_set(error, STATUS_BAD_REQUEST, "it must be an object with \"tensor\", \"file\" or both");
    json_object_foreach(json, key, value) {
        if (strcmp(key, "file") != 0 && strcmp(key, "tensor") != 0)
            return error_set(error, STATUS_BAD_REQUEST,
                             "unknown key \"%.100s\"; a vector takes \"tensor\" and \"file\"", key);
        if (!json_is_string(value))
            return error_set(error, STATUS_BAD_REQUEST, "%s must be text, not %s", key,
                             json_text_kind(value));
    }
    if (!resolve_path(json, "file", folder, error))
        return false;
    vector->tensor = text_of(json, "tensor");
    if (text_of(json, "file"))
        vector->file = text_of(json, "file");
    return vector->file ||
           error_set(error, STATUS_BAD_REQUEST, "it needs a \"file\", as the matrix has none");
}

static bool read_vectors(const char *folder, struct matrix_entry *entry, struct error *error) {
    json_t *vectors = json_object_get(entry->json, "vectors");
    if (json_object_size(vectors) > MATRIX_VECTORS_MAX)
        return error_set(error, STATUS_BAD_REQUEST, "it has %zu vectors, over the limit of %d",
                         json_object_size(vectors), MATRIX_VECTORS_MAX);
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(vectors, name, value) {
        struct vector_entry *vector = &entry->vectors[entry->vector_count++];
        *vector = (struct vector_entry){.name = name, .file = entry->file};
        if (!read_vector(value, folder, vector, error))
            return error_prefix(error, "vector \"%.100s\": ", name);
    }
    return true;
}

static bool read_treatment(struct matrix_entry *entry, struct error *error) {
    const char *dtype = text_of(entry->json, "dtype");
    if (dtype && !dtype_parse(dtype, &entry->dtype))
        return error_set(error, STATUS_BAD_REQUEST,
                         "dtype is what the device holds, and must be f32, f16 or bf16, not \"%.100s\"",
                         dtype);
    entry->label = text_of(entry->json, "label");
    if (entry->label && (strlen(entry->label) > MATRIX_LABEL_MAX || !is_utf8(entry->label)))
        return error_set(error, STATUS_BAD_REQUEST, "label must be at most %d bytes of UTF-8",
                         MATRIX_LABEL_MAX);
    entry->epilogue = text_of(entry->json, "epilogue");
    entry->epilogue_ir = text_of(entry->json, "epilogue_ir");
    if (entry->epilogue && entry->epilogue_ir)
        return error_set(error, STATUS_BAD_REQUEST, "it has both \"epilogue\" and \"epilogue_ir\"; keep one");
    entry->writable = json_is_true(json_object_get(entry->json, "writable"));
    entry->fastmath = json_is_true(json_object_get(entry->json, "fastmath"));
    entry->normalize = json_is_true(json_object_get(entry->json, "normalize"));
    return true;
}

static bool read_entry(const char *name, const json_t *json, const char *folder, struct matrix_entry *entry,
                       struct error *error) {
    if (!check_name(name, error))
        return false;
    if (!json_is_object(json))
        return error_set(error, STATUS_BAD_REQUEST,
                         "it must be an object such as {\"file\": \"weights.npy\"}, not %s",
                         json_text_kind(json));
    (void)snprintf(entry->name, sizeof entry->name, "%s", name);
    entry->json = json_deep_copy(json);
    if (!entry->json)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    return check_types(entry->json, error) && resolve_path(entry->json, "file", folder, error) &&
           resolve_path(entry->json, "epilogue_ir", folder, error) && read_origin(entry, error) &&
           read_treatment(entry, error) && read_vectors(folder, entry, error);
}

bool matrix_entry_from_json(const char *name, const json_t *json, const char *folder,
                            struct matrix_entry *entry, struct error *error) {
    *entry = (struct matrix_entry){0};
    if (read_entry(name, json, folder, entry, error))
        return true;
    matrix_entry_free(entry);
    return error_prefix(error, "matrix \"%.100s\": ", name);
}

/* Paths and tensor names may both hold colons, so the file is the longest part before a colon that exists.
 * Returns the colon, or NULL if all of `source` is the file. */
static const char *find_tensor_colon(const char *source) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s", source);
    struct stat status;
    if (stat(path, &status) == 0)
        return NULL;
    for (char *colon = strrchr(path, ':'); colon; colon = strrchr(path, ':')) {
        *colon = '\0';
        if (stat(path, &status) == 0 && !(S_ISDIR(status.st_mode) && strchr(colon + 1, '/')))
            return source + (colon - path);
    }
    const char *known = strstr(source, ".safetensors:");
    return known ? strchr(known, ':') : NULL;
}

static bool describe_source(const char *source, json_t *json, struct error *error) {
    if (strncmp(source, "random:", strlen("random:")) == 0)
        return set_text(json, "random", source + strlen("random:"), error);
    const char *colon = find_tensor_colon(source);
    if (!colon)
        return set_text(json, "file", source, error);
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%.*s", (int)(colon - source), source);
    return set_text(json, "file", path, error) && set_text(json, "tensor", colon + 1, error);
}

bool matrix_entry_from_source(const char *name, const char *source, struct matrix_entry *entry,
                              struct error *error) {
    json_t *json = json_object();
    bool ok = describe_source(source, json, error) && matrix_entry_from_json(name, json, NULL, entry, error);
    json_decref(json);
    return ok;
}

bool matrix_entry_set(struct matrix_entry *entry, const char *key, const char *text, struct error *error) {
    const struct matrix_key *row = find_key(key, error);
    if (!row)
        return error_prefix(error, "matrix \"%s\": ", entry->name);
    json_t *json = json_copy(entry->json);
    bool is_json = row->type == MATRIX_KEY_BOOLEAN || row->type == MATRIX_KEY_OBJECT;
    json_t *value = is_json ? json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL) : NULL;
    struct matrix_entry changed;
    bool ok = ((value && json_object_set_new(json, key, value) == 0) || set_text(json, key, text, error)) &&
              matrix_entry_from_json(entry->name, json, NULL, &changed, error);
    json_decref(json);
    if (ok) {
        matrix_entry_free(entry);
        *entry = changed;
    }
    return ok;
}

bool matrix_entry_copy(const struct matrix_entry *from, struct matrix_entry *to, struct error *error) {
    return matrix_entry_from_json(from->name, from->json, NULL, to, error);
}

void matrix_entry_free(struct matrix_entry *entry) {
    json_decref(entry->json);
    *entry = (struct matrix_entry){0};
}

static bool holds_all_but_label(const json_t *whole, json_t *part) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(part, key, value) {
        if (strcmp(key, "label") != 0 && !json_equal(value, json_object_get(whole, key)))
            return false;
    }
    return true;
}

bool matrix_entry_equal_but_for_label(const struct matrix_entry *a, const struct matrix_entry *b) {
    if (strcmp(a->name, b->name) != 0 || !holds_all_but_label(a->json, b->json) ||
        !holds_all_but_label(b->json, a->json))
        return false;
    /* json_equal ignores the order of keys, but raw IR finds a vector by its place. */
    for (uint32_t i = 0; i < a->vector_count; i++) {
        if (strcmp(a->vectors[i].name, b->vectors[i].name) != 0)
            return false;
    }
    return true;
}

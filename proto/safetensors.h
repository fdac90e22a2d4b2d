/* The safetensors format: a length, a JSON header, then data; and the index of a sharded model.
 * Any thread; does no I/O. Whoever parses a header frees it. */
#ifndef PROTO_SAFETENSORS_H
#define PROTO_SAFETENSORS_H

#include <jansson.h>

#include "proto/status.h"
#include "proto/stored_tensor.h"

enum {
    SAFETENSORS_LENGTH_BYTES = 8,
    SAFETENSORS_HEADER_BYTES_MAX = 100000000,
    SAFETENSORS_JSON_VALUES_MAX = 2000000, /* a tensor takes about nine in a header, and one in an index */
};

struct safetensors {
    json_t *tensors;  /* by name */
    json_t *metadata; /* NULL for none */
    uint64_t data_offset, data_bytes;
};

/* "F16" and so on, for an element up to ELEMENT_F64. */
const char *safetensors_type_name(enum element element);

bool safetensors_has_magic(const void *bytes, size_t size);

/* From the first bytes of a file of `file_bytes`, how many of its bytes safetensors_parse needs. */
MUST_CHECK bool safetensors_header_bytes(const void *bytes, size_t size, uint64_t file_bytes,
                                         size_t *header_bytes, struct error *error);
MUST_CHECK bool safetensors_parse(const void *bytes, size_t size, uint64_t file_bytes,
                                  struct safetensors *file, struct error *error);
void safetensors_free(struct safetensors *file);

/* Refuses a header or an index with so many values that parsing it would take gigabytes. */
MUST_CHECK bool safetensors_check_json(const char *text, size_t size, struct error *error);

/* Finds a tensor of floats whose values lie within the file. With a NULL `name` it is the only one of `rank`
 * dimensions. The other tensors are not judged. */
MUST_CHECK bool safetensors_find(const struct safetensors *file, const char *name, uint32_t rank,
                                 struct stored_tensor *tensor, struct error *error);

/* The file that holds tensor `name`, by a parsed *.index.json, which owns the text. With a NULL `name`, the
 * only file there is. */
MUST_CHECK bool safetensors_find_shard(const json_t *index, const char *name, const char **shard,
                                       struct error *error);

#endif

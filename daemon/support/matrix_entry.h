/* One matrix as the config or a flag describes it. Making one reads no weights. Its maker frees it. */
#ifndef DAEMON_SUPPORT_MATRIX_ENTRY_H
#define DAEMON_SUPPORT_MATRIX_ENTRY_H

#include <jansson.h>

#include "proto/product.h"
#include "proto/status.h"

struct vector_entry {
    const char *name;
    const char *file;   /* the matrix's own, unless another was given */
    const char *tensor; /* NULL for the file's only vector */
};

/* Text that was not given is NULL. */
struct matrix_entry {
    const char *name;
    const char *file; /* NULL for a random matrix */
    const char *tensor;
    uint32_t random_n, random_k;
    uint64_t random_seed;
    bool transposed;  /* layout kn */
    enum dtype dtype; /* DTYPE_NONE to follow the file */
    const char *label;
    const char *epilogue, *epilogue_ir;
    bool writable, fastmath, normalize;
    struct vector_entry vectors[MATRIX_VECTORS_MAX]; /* in the order written */
    uint32_t vector_count;
    json_t *json; /* the entry with its paths resolved, which owns all the text above */
};

/* `folder` is the config file's, or NULL to leave paths as they are. */
MUST_CHECK bool matrix_entry_from_json(const char *name, const json_t *json, const char *folder,
                                       struct matrix_entry *entry, struct error *error);
/* `source` is FILE, FILE:TENSOR or random:NxK. */
MUST_CHECK bool matrix_entry_from_source(const char *name, const char *source, struct matrix_entry *entry,
                                         struct error *error);
MUST_CHECK bool matrix_entry_copy(const struct matrix_entry *from, struct matrix_entry *to,
                                  struct error *error);
void matrix_entry_free(struct matrix_entry *entry);

#endif

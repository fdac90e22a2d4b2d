/* One matrix as the config or a flag describes it. Making one reads no weights. Its maker frees it. */
#ifndef DAEMON_SUPPORT_MATRIX_ENTRY_H
#define DAEMON_SUPPORT_MATRIX_ENTRY_H

#include <jansson.h>

#include "proto/product.h"
#include "proto/status.h"

enum matrix_key_type { MATRIX_KEY_TEXT, MATRIX_KEY_PATH, MATRIX_KEY_BOOLEAN, MATRIX_KEY_OBJECT };

struct matrix_key {
    const char *key;
    enum matrix_key_type type;
    const char *values; /* for people, as are the rest */
    const char *initial;
    const char *help;
};

extern const struct matrix_key matrix_keys[];
extern const size_t matrix_key_count;

struct vector_entry {
    const char *name;
    const char *file;   /* the matrix's own, unless another was given */
    const char *tensor; /* NULL for the file's only vector */
};

/* Text that was not given is NULL. */
struct matrix_entry {
    char name[MATRIX_NAME_MAX + 1];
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
/* Changes one key, from the text of `--set matrices.NAME.KEY=TEXT`. */
MUST_CHECK bool matrix_entry_set(struct matrix_entry *entry, const char *key, const char *text,
                                 struct error *error);
MUST_CHECK bool matrix_entry_copy(const struct matrix_entry *from, struct matrix_entry *to,
                                  struct error *error);
void matrix_entry_free(struct matrix_entry *entry);

/* Whether the two would load the same from the same files. */
bool matrix_entry_equal_but_for_label(const struct matrix_entry *a, const struct matrix_entry *b);

#endif

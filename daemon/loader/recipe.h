/* All that makes a matrix besides its weights: the config entry, the files as they were, the epilogue and its
 * vectors. Versions that were put share the recipe of the one they replace. Loader thread; counted. */
#ifndef DAEMON_LOADER_RECIPE_H
#define DAEMON_LOADER_RECIPE_H

#include "daemon/epilogue/epilogue.h"
#include "daemon/loader/source.h"

struct recipe {
    unsigned references;
    struct matrix_entry entry;
    struct stamps stamps;
    struct epilogue *epilogue; /* NULL for none */
    void *linked_kernels;
    size_t linked_kernels_bytes;
    float *vectors; /* vector_length × entry.vector_count */
    uint32_t vector_length;
    uint64_t hash; /* of all in it that bears on a result */
};

MUST_CHECK bool recipe_create(const struct matrix_entry *entry, struct recipe **recipe, struct error *error);

/* Reads the epilogue and the vectors that go with this source's weights, and links where the backend needs
 * it. */
MUST_CHECK bool recipe_prepare(struct recipe *recipe, const struct source *source,
                               const struct backend_info *backend, struct worker *worker,
                               struct error *error);

/* Frees what only a put would need again, unless one may come. */
void recipe_trim(struct recipe *recipe);
void recipe_release(struct recipe *recipe);

#endif

/* Makes a matrix resident: streams its weights to the backend, names its version, plans it and checks it.
 * Loader thread. The last reference, dropped on any thread, hands the matrix back here to be destroyed. */
#ifndef DAEMON_LOADER_LOADED_H
#define DAEMON_LOADER_LOADED_H

#include "daemon/loader/recipe.h"

/* Where matrices are made. It outlives them all. */
struct workshop {
    struct worker worker;
    struct backend *backend;
    struct engine *engine;
};

struct loaded {
    struct matrix matrix;
    struct recipe *recipe;
    bool from_put;
    struct workshop *workshop;
    struct loader_job destruction;
};

static inline struct loaded *loaded_of(struct matrix *matrix) {
    return CONTAINER_OF(matrix, struct loaded, matrix);
}

/* Reads only the header of the entry's weights, to find a wrong path or tensor before a long load begins. */
MUST_CHECK bool loaded_preview(struct workshop *workshop, const struct matrix_entry *entry,
                               struct error *error);

/* Each gives an unpublished matrix with one reference. */
MUST_CHECK bool loaded_from_entry(struct workshop *workshop, const struct matrix_entry *entry,
                                  struct matrix **matrix, struct error *error);
MUST_CHECK bool loaded_from_put(struct loaded *replaced, const struct load_put *put, const char *label,
                                struct matrix **matrix, struct error *error);

/* Whether loading `entry` again would start from the same entry and the same files. */
bool loaded_is_current(const struct loaded *loaded, const struct matrix_entry *entry);

#endif

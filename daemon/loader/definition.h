/* What the config makes of a matrix: its entry, its files as they were, and its compiled epilogue. Versions
 * share one by reference, and it does not change once the first of them is published. Load threads. */
#ifndef DAEMON_LOADER_DEFINITION_H
#define DAEMON_LOADER_DEFINITION_H

#include "daemon/epilogue/epilogue.h"
#include "daemon/loader/input_files.h"

struct definition {
    atomic_uint references;
    struct matrix_entry entry;
    struct input_files files;
    uint64_t weights_hash;     /* source_hash of the configured weights; 0 if nothing needed it */
    struct epilogue *epilogue; /* NULL for none */
    void *linked_kernels;
    size_t linked_kernels_bytes;
    uint64_t hash; /* of `normalize`, the epilogue and the vectors' names */
};

MUST_CHECK bool definition_create(const struct matrix_entry *entry, struct definition **definition,
                                  struct error *error);

/* Reads the epilogue, and links it where the backend needs that. */
MUST_CHECK bool definition_compile(struct definition *definition, const struct backend_info *backend,
                                   struct progress *progress, struct error *error);

void definition_release(struct definition *definition);

#endif

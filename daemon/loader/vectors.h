/* The vectors that a matrix's epilogue uses, as one array of N × vector_count, with the values for one column
 * of the result side by side. Load threads. */
#ifndef DAEMON_LOADER_VECTORS_H
#define DAEMON_LOADER_VECTORS_H

#include "daemon/loader/source.h"

/* `*vectors`, which the caller frees, is NULL if the entry has none. */
MUST_CHECK bool vectors_allocate(const struct matrix_entry *entry, const struct source *source,
                                 float **vectors, struct error *error);

/* Reads one vector from a file, into every `stride`-th place from `to`. */
MUST_CHECK bool vectors_read(const struct tensor_query *query, struct input_files *files,
                             const struct source *source, struct progress *progress, float *to, size_t stride,
                             struct error *error);

/* Takes them all from the source's put, which must have exactly the entry's. */
MUST_CHECK bool vectors_from_put(const struct matrix_entry *entry, const struct source *source,
                                 float *vectors, struct error *error);

#endif

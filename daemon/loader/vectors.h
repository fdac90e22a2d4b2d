/* Reads the vectors that a matrix's epilogue uses. Loader thread. */
#ifndef DAEMON_LOADER_VECTORS_H
#define DAEMON_LOADER_VECTORS_H

#include "daemon/loader/source.h"

/* `*table` is N × vector_count, column by column, or NULL with no vectors. The caller frees it, even after a
 * failure. */
MUST_CHECK bool vectors_read(const struct matrix_entry *entry, const struct source *source,
                             struct stamps *stamps, struct worker *worker, float **table,
                             struct error *error);

#endif

/* The rows of B in order, from a file of any layout, from the generator or from a put.
 * Loader thread; whoever opens one closes it. */
#ifndef DAEMON_LOADER_SOURCE_H
#define DAEMON_LOADER_SOURCE_H

#include "daemon/loader/tensor_file.h"

struct source {
    uint32_t n, k;
    struct stored_tensor format; /* of the values that `read` gives */
    size_t row_bytes;
    enum dtype dtype; /* what the device is to hold */
    const char *narrowed_from;
    const char *origin; /* for the log and for messages */
    bool transposed;    /* its users call B's rows columns */

    /* Fills `to` with `rows` × K packed values. */
    bool (*read)(struct source *, uint32_t first_row, uint32_t rows, void *to, struct error *);

    uint64_t seed;
    const struct row_store *store;
    struct tensor_file file;
    char file_origin[PATH_MAX + 256]; /* its path, and the tensor's name */
    /* Where a file holds B column by column, a band of whole rows is read at once. */
    char *band;
    uint32_t band_first_row, band_rows;
};

/* Neither holds anything after a failure. `dtype` is that of the matrix being replaced. */
MUST_CHECK bool source_open_entry(const struct matrix_entry *entry, struct stamps *stamps,
                                  struct worker *worker, struct source *source, struct error *error);
MUST_CHECK bool source_open_put(const struct load_put *put, enum dtype dtype, struct source *source,
                                struct error *error);
void source_close(struct source *source);

#endif

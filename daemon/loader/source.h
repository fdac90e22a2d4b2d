/* The rows of B in order, from a file of any layout, from the generator or from a put.
 * Load threads; whoever opens one closes it. */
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
    const struct load_put *put;
    struct tensor_file file;
    char file_origin[PATH_MAX + 256]; /* its path, and the tensor's name */
    /* Where a file or a put holds B column by column, a band of whole rows is read at once. */
    char *band;
    uint32_t band_first_row, band_rows;
};

/* Neither holds anything after a failure. `dtype` is that of the matrix being replaced. */
MUST_CHECK bool source_open_entry(const struct matrix_entry *entry, struct input_files *files,
                                  struct progress *progress, struct source *source, struct error *error);
MUST_CHECK bool source_open_put(const struct load_put *put, enum dtype dtype, struct source *source,
                                struct error *error);

/* Copies bytes of a put's payload. */
void source_copy_payload(const struct source *source, uint64_t offset, size_t bytes, void *to);

/* Tells configured weights apart by their stored values alone, whatever the file's name, format and other
 * tensors, and whatever the entry makes of them. Never 0. Saved puts hold it, so it must not change. */
MUST_CHECK bool source_hash(const struct source *source, struct progress *progress, uint64_t *hash,
                            struct error *error);

void source_close(struct source *source);

#endif

/* Drives a backend's tables directly, for the search benchmark and the search tests. Any failure ends the
 * program with a message. One thread. */
#ifndef BENCH_SEARCH_DRIVER_H
#define BENCH_SEARCH_DRIVER_H

#include "daemon/backend/table.h"

extern struct backend *driver_backend;
extern uint32_t driver_repeats; /* passes so far that had to be submitted again */

void driver_open(const char *name, const char *isa, int threads);
void driver_close(void);

/* Zeroed memory that searches can read and write. */
struct backend_buffer driver_buffer(size_t bytes);
void driver_free(struct backend_buffer *buffer);

struct backend_table *driver_create(struct backend_table_spec spec, uint32_t slots);
void driver_write(const struct table_write *write);

/* Runs the segments in as few passes as they fit, as many at once as may be, and returns the sum of the
 * passes' `scored`. */
uint64_t driver_search(struct backend_table *table, uint32_t dim, struct search_segment *segments,
                       uint32_t count);

#endif

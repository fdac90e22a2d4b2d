/* Decides which waiting rows run next, and answers requests as their slices complete.
 * Engine thread only; does no I/O, reads no clock, and allocates only when it is made. */
#ifndef DAEMON_CORE_BATCHER_H
#define DAEMON_CORE_BATCHER_H

#include "daemon/core/request.h"

struct batcher;

/* Of `backend` it uses only pass_rows, slice_columns and `tables`. A `max_rows` of 0 means as many as a pass
 * holds. */
struct batcher *batcher_create(struct backend *backend, uint64_t max_delay_us, uint32_t max_rows);
void batcher_destroy(struct batcher *batcher);

/* Takes a request whose `internal` is set. One with no rows, or after a failure, is answered at once. */
void batcher_add(struct batcher *batcher, struct request *request, uint64_t now_ns);

/* The slice to submit now, valid until the next call, or NULL. It counts as in flight from here on. A slice
 * with no `matrix` is a table's, and is submitted already, since only that tells whether it is the last. */
const struct slice *batcher_next(struct batcher *batcher, uint64_t now_ns);

/* The oldest slice in flight has completed. True if it was a client's work. */
bool batcher_complete(struct batcher *batcher, uint64_t now_ns);

/* Answers waiting requests that have timed out or been cancelled. Cheap enough for every turn. */
void batcher_prune(struct batcher *batcher, uint64_t now_ns);

/* Holds no batch open from now on. */
void batcher_hurry(struct batcher *batcher);

/* Forgets what is in flight, and answers every request, now and later, with STATUS_DEVICE_FAILED. */
void batcher_fail(struct batcher *batcher, uint64_t now_ns);

uint32_t batcher_in_flight(const struct batcher *batcher);

/* With nothing in flight: when batcher_next or batcher_prune next has work. UINT64_MAX if nothing waits. */
uint64_t batcher_due_ns(const struct batcher *batcher);

#endif

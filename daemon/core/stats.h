/* Counters since start, by matrix name. The registry owns them, so they outlast reloads.
 * Only the engine thread records, with plain stores; any thread counts refusals and reads. */
#ifndef DAEMON_CORE_STATS_H
#define DAEMON_CORE_STATS_H

#include <stdatomic.h>

#include "proto/product.h"
#include "proto/status.h"

enum {
    STATS_NAMES_MAX = 4096, /* later names are counted under the empty one */
    /* Bucket i counts values above 2^(i-1) and up to 2^i, in microseconds or rows; the last has no bound. */
    HISTOGRAM_BUCKETS = 25,
};

struct histogram {
    uint64_t buckets[HISTOGRAM_BUCKETS]; /* not cumulative */
    uint64_t count;
    uint64_t sum; /* in nanoseconds or rows */
};

/* A copy of the counters. They are read one by one, so two of them may be a few requests apart. */
struct stats_report {
    const char *name;   /* lasts as long as the registry; empty for errors that concern no served matrix */
    uint64_t requests;  /* accepted and answered, with a result or not */
    uint64_t succeeded; /* those answered with a result */
    uint64_t rows;      /* of those that succeeded */
    uint64_t request_ns,
        compute_ns; /* their summed time to the answer, from acceptance and from first work */
    uint64_t batches, largest_batch_rows;
    uint64_t queued_rows;                          /* a gauge: accepted, and not yet in a batch */
    uint64_t errors, errors_by_code[STATUS_COUNT]; /* refusals too */
    struct histogram queue_time;                   /* for each request, from acceptance to first work */
    struct histogram device_time, batch_rows;      /* for each batch */
};

struct stats;        /* the table */
struct matrix_stats; /* one name's entry */

struct stats *stats_create(void);
void stats_destroy(struct stats *stats);

/* Finds or adds a name's entry; NULL stands for the empty name. One thread at a time may pass a name. */
struct matrix_stats *stats_entry(struct stats *stats, const char *name);

/* Entries are numbered from 0, which is the empty name's, and are only ever added. */
size_t stats_count(const struct stats *stats);
void stats_read(const struct stats *stats, size_t index, struct stats_report *report);
void stats_read_entry(const struct matrix_stats *entry, struct stats_report *report);
void stats_read_total(const struct stats *stats, struct stats_report *report);

/* Counts an error that the engine never saw. */
void stats_count_refusal(struct matrix_stats *entry, enum status status);

/* Engine thread. */
void stats_record_queued(struct matrix_stats *entry, int64_t change_rows);
void stats_record_batch(struct matrix_stats *entry, uint32_t rows, uint64_t device_ns);
void stats_record_result(struct matrix_stats *entry, uint64_t rows, uint64_t queue_ns, uint64_t compute_ns);
void stats_record_error(struct matrix_stats *entry, enum status status);

#endif

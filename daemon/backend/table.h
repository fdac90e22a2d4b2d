/* The core's only view of tables on a device. cpu/ and cuda/ implement it, as `backend->tables`.
 *
 * A table is an array of *slots*. A slot is empty, or holds a row: an id, a vector and some attributes. The
 * caller chooses the slots. A search's time grows with the highest one ever written, so it should fill
 * emptied slots first.
 *
 * Writes and searches run as slices of bounded time. These count towards BACKEND_IN_FLIGHT, and backend.h's
 * `poll` completes them in the order submitted, among the slices of products. They also take effect in that
 * order. On one table, nothing else may be submitted between the first and last slice of a write, and no
 * write between the first and last slice of a search. docs/search-method.md defines the scores. */
#ifndef DAEMON_BACKEND_TABLE_H
#define DAEMON_BACKEND_TABLE_H

#include "daemon/backend/backend.h"
#include "kernels/filter.h"
#include "kernels/score.h"

enum {
    TABLE_DIM_MAX = 16384,
    TABLE_SLOTS_MAX = 1 << 28,
    TABLE_ATTRIBUTES_MAX = 64,
    SEARCH_K_MAX = TOP_K_MAX,
    SEARCH_PASSES = 2, /* begun and not yet finished */
    SEARCH_PASS_QUERIES = 1024,
    SEARCH_PASS_RESULTS = BACKEND_PASS_RESULTS, /* the sum of k over a pass's queries */
    SEARCH_PASS_TESTS = 1 << 14, /* over a pass's filters, each counted once, as are their values */
    SEARCH_PASS_VALUES = 1 << 20,
    FILTER_TESTS_MAX = 1024,
};

struct backend_table;

struct backend_table_spec {
    uint32_t dim;
    enum dtype dtype;
    enum metric metric;
    uint32_t attribute_count;
    bool unscreened; /* keep no int8 copy, and score every row; the answers are the same */
};

/* In any host memory, which stays in place until the last slice completes. No slot comes twice. */
struct table_write {
    struct backend_table *table;
    uint32_t rows;         /* at least 1 */
    const uint32_t *slots; /* all reserved */
    const int64_t *ids;    /* -1 empties the slot, and the rest of that row is ignored */
    /* rows × dim of the table's dtype, packed and aligned for it, each passing `score_takes`. NULL keeps the
     * vectors of slots that hold rows, and is what a write that only empties slots gives. */
    const void *vectors;
    /* rows × attribute_count keys, row by row, and for each row a bit for every attribute that is not NULL.
     * All of a row's attributes are replaced. With NULL for both, they are kept. */
    const int64_t *attributes;
    const uint64_t *present;
};

/* In any host memory, which stays in place until the pass is finished. */
struct search_filter {
    const struct filter_test *tests;
    const int64_t *values;
    uint32_t test_count; /* at least 1 */
    uint32_t value_count;
};

/* Consecutive queries of one request, packed without padding. */
struct search_segment {
    struct buffer_ref queries; /* rows × dim of `dtype`, whatever the table's is */
    struct buffer_ref scores;  /* rows × k of f32, best first, then the worst infinity */
    struct buffer_ref ids;     /* rows × k of int64, then -1 */
    uint32_t rows, k;          /* both at least 1 */
    enum dtype dtype;
    bool has_threshold;
    float threshold;                    /* not NaN; a score equal to it stays */
    const struct search_filter *filter; /* NULL for none; segments with one pointer share its evaluation */
    /* Set by `search_finish`: the first query that fails `score_takes`, and so found nothing; or -1. */
    int32_t bad_row;
};

/* Queries that read a table together. It stays in place until it is finished. */
struct search_pass {
    struct backend_table *table;
    struct search_segment *segments;
    uint32_t segment_count;
    uint32_t rows; /* over all segments: at least 1, and at most `search_rows` */
    uint32_t slot; /* below SEARCH_PASSES, and held by this search alone until it is finished */
    /* Set by `search_finish`: the pairs of a query and a row that the screen did not rule out. A GPU
     * without the screen counts every slot, whatever the filter. */
    uint64_t scored;
};

struct table_ops {
    /* One thread at a time, which need not be the loader. These may block, and run while the engine serves.
     * They fail as backend.h's loader operations do: STATUS_OVERLOADED says that the device is full. */
    bool (*create)(struct backend *, const struct backend_table_spec *, struct backend_table **,
                   struct error *);
    /* Makes slots 0 to `slots` - 1 usable; new ones are empty. Returns at once if they are. After a failure
     * the table is as it was. */
    bool (*reserve)(struct backend *, struct backend_table *, uint32_t slots, struct error *);
    /* None of its slices may be in flight. */
    void (*destroy)(struct backend *, struct backend_table *);

    /* Any thread. Bytes of device memory in this table; `memory_bytes` includes them. */
    uint64_t (*bytes)(const struct backend_table *);

    /* Engine thread. None of these waits for the device, or allocates. A failure shows in a later poll. */

    /* Submits the write's next slice. True if that was its last. */
    bool (*write_submit)(struct backend *, const struct table_write *);
    /* The most queries that a pass of this table takes: from 1 to SEARCH_PASS_QUERIES, and always the same.
     */
    uint32_t (*search_rows)(const struct backend_table *);
    /* Submits the pass's next slice. True if that was its last. */
    bool (*search_submit)(struct backend *, struct search_pass *);
    /* Called when a pass's last slice has completed. True if it is finished. False, which is rare and comes
     * at most once, says that some queries need a slower method: submit the same pass again, from the start.
     * Writes may come before that. */
    bool (*search_finish)(struct backend *, struct search_pass *);
};

#endif

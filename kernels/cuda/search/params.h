/* What the host tells the kernels for tables. Each kernel takes one of these structures by value. */
#ifndef KERNELS_CUDA_SEARCH_PARAMS_H
#define KERNELS_CUDA_SEARCH_PARAMS_H

#include "kernels/screen.h"
#include "kernels/table_layout.h"

/* A *tile* is this many consecutive slots, and one warp's work. Its int8 copy is a `screen_row` for each
 * slot, then the first COPY_CHUNK values of every row, then the next COPY_CHUNK of every row, and so on. */
enum { TILE_SLOTS = 32, COPY_CHUNK = 64 };

/* The screen multiplies this many queries by this many values at a time. Rounded queries are padded to both.
 */
enum { SCREEN_QUERIES = 8, SCREEN_DEPTH = 2 * COPY_CHUNK };

enum { TABLE_THREADS = 256, CENTRE_THREADS = SCREEN_SAMPLES, FILTER_SLOTS = 16 };
enum { FILTER_BLOCKS = 3 }; /* that an SM holds at once */
enum { PLAIN_THREADS = 128, PLAIN_QUERIES = 4, REFINE_THREADS_MAX = 1024 };

/* The more queries a block of the screen takes, the more registers each of its threads needs. */
#define SCREEN_THREADS(queries) ((queries) <= 32 ? 512 : (queries) <= 64 ? 384 : 256)

struct device_table {
    struct table_layout layout;
    uint32_t copy_pitch; /* a multiple of COPY_CHUNK; 0 without a copy */
    struct table_piece *pieces;
    float *centre, *mean, *new_mean;
    uint32_t *has_drifted; /* at the last look for a centre */
};

NUMERICS uint32_t copy_tile_bytes(uint32_t copy_pitch) {
    return TILE_SLOTS * ((uint32_t)sizeof(struct screen_row) + copy_pitch);
}

/* One step of a write. The arrays are those of `struct table_write`, from the step's first row. */
struct write_params {
    struct device_table table;
    uint32_t first, count;
    const uint32_t *slots;
    const int64_t *ids, *attributes;
    const uint64_t *present;
    const char *vectors;
};

/* A row that may be among a query's best. */
struct candidate {
    float merit;   /* exact, or else the most that it can be */
    uint32_t slot; /* with CANDIDATE_EXACT if the merit is */
} __attribute__((aligned(8)));

#define CANDIDATE_EXACT 0x80000000U

struct query_request {
    const char *values;
    float *scores;
    int64_t *ids;
    enum value_type type;
    uint32_t k, filter;
    float bar;                    /* the least merit that is wanted */
    uint32_t first_place, places; /* its list, among the pass's candidates */
} __attribute__((aligned(16)));

/* A query is *unscreenable* once the screen has let too many rows through. It then gets no answer. */
enum query_status { QUERY_ACTIVE, QUERY_BAD, QUERY_UNSCREENABLE };

struct query_state {
    struct query_request request; /* whose bar rises as rows are found */
    struct screen_query bound;
    enum query_status status;
    int64_t bar_id;  /* the highest id that is wanted among rows exactly at the bar */
    uint32_t count;  /* of candidates, with those that found no place */
    uint32_t scored; /* exactly */
    uint32_t blocks_done;
} __attribute__((aligned(128)));

/* The most candidates of a query that `refine` scores between rounds. */
NUMERICS uint32_t refine_subsets(uint32_t k) {
    return 2 * k + 12;
}

struct query_outcome {
    enum query_status status;
    uint32_t scored;
} __attribute__((aligned(8)));

struct filter_program {
    uint32_t first_test, test_count, first_value, unused; /* with no tests, every row passes */
};

/* A search takes the tiles in *rounds*, and raises the bars after each. Its i-th tile is number
 * i × stride % tile_count. */
struct search_params {
    struct device_table table;
    uint32_t query_count, filter_count; /* no filters, or one for every query */
    uint32_t tile_count, stride;
    uint32_t first, count; /* the round's share of that order */
    bool is_screened;
    bool is_last; /* for `refine`: score every candidate, and answer */

    const struct query_request *requests; /* in host memory, as are the next two */
    struct query_outcome *outcomes;
    const char *staged_filters;
    uint32_t filter_bytes; /* a multiple of 16 */

    struct filter_program *filters; /* where the staged bytes go; the next two lie among them */
    const struct filter_test *tests;
    const int64_t *filter_values;
    uint32_t *passing; /* [count][filter_count]: a bit for each row of the round's tiles */

    struct query_state *queries;
    float *values;   /* [query_count][pitch] */
    int8_t *rounded; /* see rounded_query_offset */
    struct candidate *candidates;
};

#endif

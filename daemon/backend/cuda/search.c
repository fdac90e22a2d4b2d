/* Each round lists the rows that reach a query's bar, and `refine` then raises the bar. A round that
 * multiplies the rows seen by g finds about g × k new ones, so rounds grow as fast as the lists allow.
 *
 * Without the screen, a round is never longer than a list has room for. With it, a list can overflow, and
 * that query is searched again without it. */
#include "daemon/backend/cuda/search.h"

#include <sys/param.h>

#include "daemon/backend/cuda/buffers.h"
#include "daemon/backend/value_type.h"

enum {
    PASS_VALUES = 2 << 20,
    PASS_CANDIDATES = 8 << 20,
    ROUND_FILTER_TILES = 2 << 20, /* filters × tiles */
    FILTER_BYTES = SEARCH_PASS_QUERIES * sizeof(struct filter_program) +
                   SEARCH_PASS_TESTS * sizeof(struct filter_test) + SEARCH_PASS_VALUES * sizeof(int64_t),
    SCREEN_QUERIES_MAX = SCREEN_QUERIES << (TABLE_SCREEN_128 - TABLE_SCREEN_8),

    UNSCREENED_VALUES = 4 << 20, /* rows × queries × dim, up to which the screen saves less than it costs */
    FIRST_PAIRS = 32768,         /* of a row and a query, all of which the first round lists */
    FIRST_ROWS_MIN = 1024,
    FIRST_ROWS_MAX = 4096,
    FIRST_ROWS_PER_RESULT = 16,
    SURVIVORS_PER_RESULT = 24, /* allowed for in a list; the screen usually leaves 2 to 8 */
    ROUND_RESULTS = 32768,     /* g × the sum of k, which costs about as much as one more round */
    QUERY_RESULTS = 2560,      /* g × the greatest k, likewise, since one block goes through a list */
    TEST_TERMS = 64,           /* that cost as much as the screen's test of a product */
    GROWTH_MIN = 8,

    SCREEN_TILES = 32,  /* for each SM, below which a block takes fewer queries */
    REFINE_SUBSETS = 2, /* for each block, while there are SMs to spare */
};

/* What an H100 does in under a millisecond. Shorter slices would each lose a few per cent in starting
 * and ending. */
static const double slice_bytes = 1.6e9, slice_screened_terms = 3e11, slice_exact_terms = 8e9;

struct search_notes {
    struct query_request requests[SEARCH_PASS_QUERIES];
    struct query_outcome outcomes[SEARCH_PASS_QUERIES];
    _Alignas(16) char filters[FILTER_BYTES];
};

/* Only its layout is used, for device memory. */
struct search_memory {
    struct query_state queries[SEARCH_PASS_QUERIES];
    float values[PASS_VALUES];
    int8_t rounded[PASS_VALUES];
    struct candidate candidates[PASS_CANDIDATES];
    uint32_t passing[ROUND_FILTER_TILES];
    char filters[FILTER_BYTES];
};

_Static_assert(PASS_VALUES / TABLE_DIM_MAX >= SCREEN_QUERIES_MAX, "the widest table has a block of queries");
_Static_assert(PASS_CANDIDATES / 2 / SEARCH_PASS_RESULTS >= 2, "a list has room for a round beside its best");

bool gpu_search_open(struct gpu_search *search, struct gpu *gpu, struct error *error) {
    return gpu_allocate(gpu, sizeof(struct search_memory), 0, &search->memory, error) &&
           gpu_allocate_host(sizeof *search->notes, (void **)&search->notes, error);
}

void gpu_search_close(struct gpu_search *search, struct gpu *gpu) {
    if (search->notes != NULL)
        (void)cudaFreeHost(search->notes);
    gpu_free(gpu, search->memory, sizeof(struct search_memory));
}

uint32_t gpu_search_rows(const struct backend_table *table) {
    uint32_t rows = PASS_VALUES / round_up(table->device.layout.pitch, SCREEN_DEPTH);
    return MIN(SEARCH_PASS_QUERIES, rows - rows % SCREEN_QUERIES_MAX);
}

static void stage_filters(struct gpu_search *search, const struct search_filter *const *filters,
                          uint32_t count) {
    struct search_params *params = &search->params;
    if (count == 1 && filters[0] == NULL)
        return;
    struct filter_program *programs = (struct filter_program *)search->notes->filters;
    uint32_t test_count = 0, value_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        struct search_filter filter = filters[i] != NULL ? *filters[i] : (struct search_filter){0};
        programs[i] = (struct filter_program){test_count, filter.test_count, value_count, 0};
        test_count += filter.test_count;
        value_count += filter.value_count;
    }
    struct filter_test *tests = (struct filter_test *)(programs + count);
    int64_t *values = (int64_t *)(tests + test_count);
    for (uint32_t i = 0; i < count; i++) {
        if (filters[i] != NULL)
            memcpy(tests + programs[i].first_test, filters[i]->tests, filters[i]->test_count * sizeof *tests);
        if (filters[i] != NULL && filters[i]->value_count > 0)
            memcpy(values + programs[i].first_value, filters[i]->values,
                   filters[i]->value_count * sizeof *values);
    }
    params->filter_count = count;
    params->filter_bytes = round_up((size_t)((char *)(values + value_count) - search->notes->filters), 16);
    params->tests = (struct filter_test *)(params->filters + count);
    params->filter_values = (const int64_t *)(params->tests + test_count);
}

static void *row_address(struct buffer_ref start, size_t row, size_t row_bytes) {
    return gpu_pointer(buffer_address(start) + row * row_bytes);
}

/* Returns the sum of k. */
static uint32_t stage_queries(struct gpu_search *search, const struct search_pass *pass) {
    const struct table_layout *layout = &search->params.table.layout;
    const struct search_filter *filters[SEARCH_PASS_QUERIES];
    uint32_t filter_count = 0, results = 0;
    for (uint32_t i = 0; i < search->params.query_count; i++) {
        const struct search_segment *segment = &pass->segments[search->sources[i].segment];
        uint32_t row = search->sources[i].row;
        search->notes->requests[i] = (struct query_request){
            .values = row_address(segment->queries, row, layout->dim * dtype_bytes(segment->dtype)),
            .scores = row_address(segment->scores, row, segment->k * sizeof(float)),
            .ids = row_address(segment->ids, row, segment->k * sizeof(int64_t)),
            .type = value_type_of(segment->dtype),
            .k = segment->k,
            .filter = search_filter_number(filters, &filter_count, segment->filter),
            .bar = segment->has_threshold ? score_of_merit(layout->metric, segment->threshold) : -INFINITY};
        results += segment->k;
    }
    stage_filters(search, filters, filter_count);
    return results;
}

/* Half of the candidates' places are shared equally, and half in proportion to k. */
static void plan_rounds(struct gpu_search *search, uint32_t results) {
    const struct search_params *params = &search->params;
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a pass has a query
    uint32_t per_result = PASS_CANDIDATES / 2 / results,
             per_query = PASS_CANDIDATES / 2 / params->query_count;
    uint32_t places_used = 0, spare_rows = UINT32_MAX;
    search->k_max = 1;
    for (struct query_request *request = search->notes->requests;
         request < search->notes->requests + params->query_count; request++) {
        request->first_place = places_used;
        request->places = per_query + per_result * request->k;
        places_used += request->places;
        spare_rows = MIN(spare_rows, request->places - request->k);
        search->k_max = MAX(search->k_max, request->k);
    }
    double growth_in_lists = ((double)per_query / search->k_max + per_result) / SURVIVORS_PER_RESULT;
    double growth =
        fmax(GROWTH_MIN, fmin((double)ROUND_RESULTS / results, (double)QUERY_RESULTS / search->k_max));
    search->growth = fmax(2, fmin(growth, growth_in_lists));

    const struct device_table *table = &params->table;
    double terms = (double)table->layout.pitch * params->query_count;
    double rows =
        params->is_screened
            ? fmin(slice_bytes / (table->copy_pitch + sizeof(struct screen_row)),
                   slice_screened_terms / (terms + TEST_TERMS * params->query_count))
            : fmin(fmin(slice_bytes / table->layout.row_bytes, slice_exact_terms / terms), spare_rows);
    search->tiles_max = MIN((uint32_t)(rows / TILE_SLOTS), ROUND_FILTER_TILES / MAX(1, params->filter_count));
    uint32_t first_rows = MAX(FIRST_ROWS_MIN, MIN(FIRST_ROWS_MAX, FIRST_PAIRS / params->query_count));
    search->first_tiles =
        MIN(spare_rows, MAX(first_rows, FIRST_ROWS_PER_RESULT * search->k_max)) / TILE_SLOTS;
}

static void begin(struct gpu_search *search, struct table_kernels *kernels, struct search_pass *pass) {
    bool repeats = search->phase == SEARCH_TO_REPEAT;
    uint32_t count = repeats ? search->params.query_count : 0, slots = pass->table->progress.slots;
    for (uint32_t i = 0; i < pass->segment_count && !repeats; i++) {
        pass->segments[i].bad_row = -1;
        pass->scored = 0;
        for (uint32_t row = 0; row < pass->segments[i].rows; row++)
            search->sources[count++] = (struct query_source){i, row};
    }
    const struct device_table *table = &pass->table->device;
    struct search_memory *memory = gpu_pointer(search->memory);
    search->phase = SEARCH_BEGUN;
    search->params = (struct search_params){.table = *table,
                                            .query_count = count,
                                            .tile_count = divide_up(slots, TILE_SLOTS),
                                            .stride = search_stride(divide_up(slots, TILE_SLOTS)),
                                            .is_screened = !repeats && table->copy_pitch != 0 &&
                                                           (uint64_t)slots * count * table->layout.pitch >
                                                               UNSCREENED_VALUES,
                                            .requests = search->notes->requests,
                                            .outcomes = search->notes->outcomes,
                                            .staged_filters = search->notes->filters,
                                            .filters = (struct filter_program *)memory->filters,
                                            .passing = memory->passing,
                                            .queries = memory->queries,
                                            .values = memory->values,
                                            .rounded = memory->rounded,
                                            .candidates = memory->candidates};
    plan_rounds(search, stage_queries(search, pass));
    uint32_t blocks = count + divide_up(search->params.filter_bytes, 16ULL * TABLE_THREADS);
    table_launch(kernels, TABLE_PREPARE, (struct launch){.blocks_x = blocks, .threads = TABLE_THREADS},
                 &search->params);
}

/* The rounds that are left grow alike, or are equally long, so that none is a mere remainder. */
static uint32_t next_round_tiles(const struct gpu_search *search, uint32_t seen) {
    uint32_t all = search->params.tile_count, left = all - seen;
    double ratio = (double)all / MAX(seen, 1), tiles = search->first_tiles;
    if (seen > 0)
        tiles = seen * (pow(ratio, 1 / ceil(log(ratio) / log(search->growth))) - 1);
    return (uint32_t)fmin(ceil(tiles), (double)divide_up(left, divide_up(left, search->tiles_max)));
}

static uint32_t multiprocessors(const struct table_kernels *kernels) {
    return (uint32_t)kernels->gpu->properties.multiProcessorCount;
}

static void launch_filters(struct table_kernels *kernels, struct search_params *params) {
    uint32_t blocks = divide_up(params->count, TABLE_THREADS * FILTER_SLOTS / TILE_SLOTS);
    uint32_t shares = MIN(params->filter_count, MAX(1, FILTER_BLOCKS * multiprocessors(kernels) / blocks));
    table_launch(kernels, TABLE_APPLY_FILTERS,
                 (struct launch){.blocks_x = blocks, .blocks_y = shares, .threads = TABLE_THREADS}, params);
}

/* A short round keeps many rows, which a warp lists for one query after another. So there a block takes
 * fewer queries, and more warps share the work. */
static void launch_screen(struct table_kernels *kernels, struct search_params *params) {
    uint32_t depth = round_up(params->table.copy_pitch, SCREEN_DEPTH), queries = SCREEN_QUERIES;
    enum table_kernel kernel = TABLE_SCREEN_8;
    for (; queries < MIN(params->query_count, SCREEN_QUERIES_MAX) &&
           2 * queries * depth <= kernels->table[kernel + 1].shared_bytes &&
           params->count * divide_up(params->query_count, queries) > SCREEN_TILES * multiprocessors(kernels);
         kernel++)
        queries *= 2;
    uint32_t groups = divide_up(params->query_count, queries);
    struct launch launch = {.blocks_x = groups,
                            .blocks_y = MIN(MAX(1, multiprocessors(kernels) / groups), params->count),
                            .threads = SCREEN_THREADS(queries),
                            .shared_bytes = queries * depth};
    table_launch(kernels, kernel, launch, params);
}

static void launch_plain(struct table_kernels *kernels, struct search_params *params) {
    uint64_t warps = params->count * divide_up(params->query_count, PLAIN_QUERIES);
    struct launch launch = {.blocks_x = divide_up(warps, PLAIN_THREADS / 32), .threads = PLAIN_THREADS};
    table_launch(kernels, params->query_count == 1 ? TABLE_PLAIN_ONE : TABLE_PLAIN_MANY, launch, params);
}

/* A warp scores one row at a time, so there are as many as there are rows to score, or as the device holds.
 */
static void launch_refine(struct table_kernels *kernels, struct gpu_search *search) {
    struct search_params *params = &search->params;
    uint32_t threads = REFINE_THREADS_MAX;
    while (threads > TABLE_THREADS &&
           params->query_count > multiprocessors(kernels) * (REFINE_THREADS_MAX / threads))
        threads /= 2;
    uint32_t blocks = MAX(1, multiprocessors(kernels) * (REFINE_THREADS_MAX / threads) / params->query_count);
    if (!params->is_last)
        blocks = MIN(blocks, divide_up(refine_subsets(search->k_max), REFINE_SUBSETS));
    struct launch launch = {
        .blocks_x = params->is_screened ? blocks : 1, .blocks_y = params->query_count, .threads = threads};
    table_launch(kernels, TABLE_REFINE, launch, params);
}

bool gpu_search_submit(struct gpu_search *search, struct table_kernels *kernels, struct search_pass *pass) {
    struct search_params *params = &search->params;
    if (search->phase != SEARCH_BEGUN)
        begin(search, kernels, pass);
    if (params->is_screened && pass->table->device.copy_pitch == 0) { /* the copy has been given up since */
        search->phase = SEARCH_TO_REPEAT;
        return true;
    }
    uint32_t all = params->tile_count;
    for (uint32_t start = params->first + params->count, seen = start; seen < all; seen += params->count) {
        uint32_t tiles = next_round_tiles(search, seen);
        if (seen - start + tiles > search->tiles_max)
            return false;
        params->first = seen;
        params->count = tiles;
        if (params->filter_count > 0)
            launch_filters(kernels, params);
        if (params->is_screened)
            launch_screen(kernels, params);
        else
            launch_plain(kernels, params);
        if (params->is_screened || seen + tiles < all)
            launch_refine(kernels, search);
    }
    params->is_last = true;
    launch_refine(kernels, search);
    return true;
}

bool gpu_search_finish(struct gpu_search *search, struct search_pass *pass) {
    struct search_params *params = &search->params;
    if (search->phase == SEARCH_TO_REPEAT)
        return false;
    uint32_t unanswered = 0;
    for (uint32_t i = 0; i < params->query_count; i++) {
        struct query_source source = search->sources[i];
        struct query_outcome outcome = search->notes->outcomes[i];
        pass->scored += params->is_screened ? outcome.scored : pass->table->progress.slots;
        if (outcome.status == QUERY_BAD)
            search_note_bad_row(&pass->segments[source.segment], source.row);
        if (outcome.status == QUERY_UNSCREENABLE)
            search->sources[unanswered++] = source;
    }
    params->query_count = unanswered;
    search->phase = unanswered > 0 ? SEARCH_TO_REPEAT : SEARCH_NEW;
    return unanswered == 0;
}

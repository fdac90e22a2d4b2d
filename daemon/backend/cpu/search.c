/* Each query has one heap of its k best rows, which all threads share, and a *bar*: the merit that a row must
 * reach to have a chance. A row is scored exactly only if the screen says that it might. */
#include "daemon/backend/cpu/search.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    PASS_QUERIES = 256,
    PASS_VALUES = 256 << 10,
    PART_BYTES = 512 << 10, /* of the copy, for one query */
    SLICE_PARTS = 24,       /* for each thread */
    FEW_PAIRS = 6,          /* of a row and a query in a block: they cost less to score than to screen */
    FEW_QUERIES = 4,
    UNSCREENED_RUN_MAX = 64,
};

struct found {
    float merit;
    int64_t id;
};

struct query {
    _Alignas(64) _Atomic float bar;
    struct screen_probe probe;
    float *values;
    struct search_segment *segment;
    uint32_t row, filter;
    bool is_bad;
    _Alignas(64) pthread_mutex_t lock;
    struct found *heap; /* the worst is at its root */
    uint32_t count;
};

/* One thread's part in a pass. Each block that the screen does not thin out doubles the run of blocks after
 * it that skip the screen. */
struct scanner {
    _Alignas(64) uint64_t scored;
    uint32_t run, left;
};

struct cpu_search {
    const struct search_kernels *kernels;
    uint32_t threads;
    const struct backend_table *table;
    uint32_t query_count, filter_count;
    uint32_t blocks, part_blocks, parts, stride, next_part;
    const struct search_filter *filters[PASS_QUERIES];
    struct query queries[PASS_QUERIES];
    float values[PASS_VALUES];
    int8_t rounded[PASS_VALUES];
    struct found heaps[SEARCH_PASS_RESULTS];
    struct scanner scanners[]; /* one for each thread */
};

struct cpu_search *cpu_search_create(const struct search_kernels *kernels, uint32_t threads) {
    struct cpu_search *search = aligned_alloc(64, sizeof *search + threads * sizeof(struct scanner));
    if (search == NULL)
        return NULL;
    search->kernels = kernels;
    search->threads = threads;
    search->next_part = 0;
    for (size_t i = 0; i < PASS_QUERIES; i++)
        pthread_mutex_init(&search->queries[i].lock, NULL);
    return search;
}

void cpu_search_destroy(struct cpu_search *search) {
    for (size_t i = 0; search != NULL && i < PASS_QUERIES; i++)
        pthread_mutex_destroy(&search->queries[i].lock);
    free(search);
}

uint32_t cpu_search_rows(const struct backend_table *table) {
    return (uint32_t)least(PASS_QUERIES, PASS_VALUES / table->layout.pitch);
}

static void begin(struct cpu_search *search, struct search_pass *pass) {
    size_t pitch = pass->table->layout.pitch;
    search->table = pass->table;
    search->query_count = search->filter_count = 0;
    struct found *heap = search->heaps;
    for (struct search_segment *segment = pass->segments; segment < pass->segments + pass->segment_count;
         segment++) {
        uint32_t filter = search_filter_number(search->filters, &search->filter_count, segment->filter);
        segment->bad_row = -1;
        for (uint32_t row = 0; row < segment->rows; row++, heap += segment->k) {
            struct query *query = &search->queries[search->query_count];
            query->values = search->values + search->query_count * pitch;
            query->probe.values = search->rounded + search->query_count++ * pitch;
            query->segment = segment;
            query->row = row;
            query->filter = filter;
            query->heap = heap;
            query->count = 0;
        }
    }
    memset(search->scanners, 0, search->threads * sizeof *search->scanners);
    search->blocks = (uint32_t)divide_up(pass->table->progress.slots, SCREEN_ROWS);
    search->part_blocks = (uint32_t)divide_up(PART_BYTES, screen_block_bytes(pitch) * (1 + pass->rows / 16));
    search->parts = (uint32_t)divide_up(search->blocks, search->part_blocks);
    search->stride = search_stride(search->parts);
}

struct cpu_search_slice cpu_search_next(struct cpu_search *search, struct search_pass *pass) {
    if (search->next_part == 0)
        begin(search, pass);
    uint32_t left = search->parts - search->next_part, parts = least(left, SLICE_PARTS * search->threads);
    struct cpu_search_slice slice = {search, search->next_part, parts, parts == left};
    search->next_part = slice.is_last ? 0 : search->next_part + parts;
    return slice;
}

static char *address_of(struct buffer_ref ref) {
    return (char *)ref.buffer->host + ref.offset;
}

static void prepare_query(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    struct cpu_search *search = ((struct cpu_search_slice *)context)->search;
    struct query *query = &search->queries[item];
    const struct search_segment *segment = query->segment;
    const struct table_layout *layout = &search->table->layout;
    size_t row_bytes = layout->dim * dtype_bytes(segment->dtype);
    dtype_widen(segment->dtype, address_of(segment->queries) + query->row * row_bytes, query->values,
                layout->dim);
    memset(query->values + layout->dim, 0, (layout->pitch - layout->dim) * sizeof(float));
    query->is_bad = !score_prepare_query(layout->metric, query->values, layout->dim);
    query->bar = segment->has_threshold ? score_of_merit(layout->metric, segment->threshold) : -INFINITY;
    if (query->is_bad || !search->table->screened)
        return;
    float residual[TABLE_DIM_MAX];
    memcpy(residual, query->values, layout->pitch * sizeof(float));
    screen_round_query(layout->metric, residual, search->table->centre, layout->pitch, &query->probe);
}

static bool is_worse(struct found a, struct found b) {
    return a.merit < b.merit || (a.merit == b.merit && a.id > b.id);
}

static void replace_root(struct found *heap, uint32_t size, struct found entry) {
    uint32_t at = 0;
    for (uint32_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], entry))
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

static void offer(struct query *query, struct found entry) {
    struct found *heap = query->heap;
    uint32_t k = query->segment->k;
    pthread_mutex_lock(&query->lock);
    if (query->count < k) {
        uint32_t at = query->count++;
        for (; at > 0 && is_worse(entry, heap[(at - 1) / 2]); at = (at - 1) / 2)
            heap[at] = heap[(at - 1) / 2];
        heap[at] = entry;
    } else if (is_worse(heap[0], entry)) {
        replace_root(heap, k, entry);
    }
    if (query->count == k)
        atomic_store_explicit(&query->bar, heap[0].merit, memory_order_relaxed);
    pthread_mutex_unlock(&query->lock);
}

static float bar_of(const struct query *query) {
    return atomic_load_explicit(&query->bar, memory_order_relaxed);
}

/* Scores the block's `rows`, or with `uppers` those that still reach the bar. Returns how many it scored. */
static uint32_t score_rows(const struct cpu_search *search, struct query *query, struct table_place block,
                           uint64_t rows, const float *uppers) {
    const struct table_layout *layout = &search->table->layout;
    uint32_t scored = 0;
    for (; rows != 0; rows &= rows - 1) {
        uint32_t row = (uint32_t)__builtin_ctzll(rows);
        if (uppers != NULL && uppers[row] < bar_of(query))
            continue;
        scored++;
        struct table_place place = {block.rows, block.index + row};
        float sum = search->kernels->sum(layout->metric == METRIC_L2, layout->type, query->values,
                                         table_vector(layout, place), layout->pitch);
        float merit = score_merit(layout->metric, sum, *table_factor(layout, place));
        if (merit >= bar_of(query))
            offer(query, (struct found){merit, *table_key(layout, place, FILTER_ID)});
    }
    return scored;
}

static uint64_t present_rows(const struct table_layout *layout, struct table_place block, uint32_t column) {
    const uint32_t *bits = table_bits(layout, block, column);
    return bits[0] | (uint64_t)bits[1] << 32;
}

static uint64_t passing_rows(const struct cpu_search *search, struct table_place block,
                             const struct search_filter *filter) {
    const struct table_layout *layout = &search->table->layout;
    uint64_t passed = present_rows(layout, block, FILTER_ID);
    if (filter == NULL)
        return passed;
    uint64_t arrived[FILTER_TESTS_MAX]; /* the rows that come to each test */
    memset(arrived, 0, filter->test_count * sizeof *arrived);
    arrived[0] = passed;
    passed = 0;
    for (uint32_t i = 0; i < filter->test_count; i++) {
        struct filter_test test = filter->tests[i];
        const int64_t *keys = table_key(layout, block, test.column);
        uint64_t present = arrived[i] & present_rows(layout, block, test.column);
        uint64_t inside = present != 0 ? present & search->kernels->within(keys, test.low, test.high) : 0;
        for (uint64_t left = test.value_count > 0 ? inside : 0; left != 0; left &= left - 1)
            if (!filter_is_inside(&test, filter->values, keys[__builtin_ctzll(left)]))
                inside ^= left & -left;
        uint64_t leaving[] = {present & inside, present & ~inside, arrived[i] & ~present};
        uint16_t targets[] = {test.if_inside, test.if_outside, test.if_null};
        for (size_t j = 0; j < COUNT_OF(targets); j++) {
            if (targets[j] == FILTER_PASS)
                passed |= leaving[j];
            else if (targets[j] != FILTER_FAIL)
                arrived[targets[j]] |= leaving[j];
        }
    }
    return passed;
}

/* The queries that want some row of a block, and those rows for each filter. */
struct wanted {
    struct query *queries[PASS_QUERIES];
    uint64_t rows[PASS_QUERIES];
    uint32_t count;
};

/* Returns how many pairs of a row and a query it had to score. */
static uint32_t screen_block(const struct cpu_search *search, uint32_t slot, const struct wanted *wanted) {
    const struct backend_table *table = search->table;
    const struct screen_block *block = cpu_table_block(table, slot);
    struct table_place place = table_place_of(&table->layout, table->pieces, slot);
    uint32_t scored = 0;
    for (uint32_t first = 0; first < wanted->count; first += SCREEN_QUERIES) {
        uint32_t count = (uint32_t)least(SCREEN_QUERIES, wanted->count - first);
        const struct screen_probe *probes[SCREEN_QUERIES];
        _Alignas(64) int32_t products[SCREEN_QUERIES][SCREEN_ROWS];
        _Alignas(64) float uppers[SCREEN_ROWS];
        for (uint32_t i = 0; i < count; i++)
            probes[i] = &wanted->queries[first + i]->probe;
        search->kernels->multiply(block, table->layout.pitch, probes, count, products);
        for (uint32_t i = 0; i < count; i++) {
            struct query *query = wanted->queries[first + i];
            uint64_t rows =
                search->kernels->bound(block, &probes[i]->bound, products[i], bar_of(query), uppers);
            scored += score_rows(search, query, place, rows & wanted->rows[query->filter], uppers);
        }
    }
    return scored;
}

static void scan_block(struct cpu_search *search, uint32_t slot, struct scanner *scanner) {
    const struct backend_table *table = search->table;
    struct table_place place = table_place_of(&table->layout, table->pieces, slot);
    struct wanted wanted;
    uint32_t pairs = wanted.count = 0;
    for (uint32_t i = 0; i < search->filter_count; i++)
        wanted.rows[i] = passing_rows(search, place, search->filters[i]);
    for (struct query *query = search->queries; query < search->queries + search->query_count; query++) {
        if (!query->is_bad && wanted.rows[query->filter] != 0) {
            wanted.queries[wanted.count++] = query;
            pairs += (uint32_t)__builtin_popcountll(wanted.rows[query->filter]);
        }
    }
    if (table->screened && pairs > FEW_PAIRS && scanner->left == 0) {
        uint32_t scored = screen_block(search, slot, &wanted);
        scanner->scored += scored;
        /* Few queries wait for memory, from which scattered rows come several times slower than a run. */
        bool has_paid = scored <= pairs / (wanted.count <= FEW_QUERIES ? 8 : 2);
        scanner->left = scanner->run = has_paid ? 0 : least(2 * scanner->run + 1, UNSCREENED_RUN_MAX);
        return;
    }
    scanner->scored += pairs;
    scanner->left -= scanner->left > 0;
    for (uint32_t i = 0; i < wanted.count; i++)
        score_rows(search, wanted.queries[i], place, wanted.rows[wanted.queries[i]->filter], NULL);
}

static void scan_part(void *context, uint32_t item, uint32_t thread) {
    const struct cpu_search_slice *slice = context;
    struct cpu_search *search = slice->search;
    uint32_t part = (uint32_t)((uint64_t)(slice->first_part + item) * search->stride % search->parts);
    uint32_t end = (uint32_t)least((part + 1) * search->part_blocks, search->blocks);
    for (uint32_t block = part * search->part_blocks; block < end; block++)
        scan_block(search, block * SCREEN_ROWS, &search->scanners[thread]);
}

static void answer_query(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    struct cpu_search *search = ((struct cpu_search_slice *)context)->search;
    struct query *query = &search->queries[item];
    size_t k = query->segment->k;
    float *scores = (float *)address_of(query->segment->scores) + query->row * k;
    int64_t *ids = (int64_t *)address_of(query->segment->ids) + query->row * k;
    for (size_t i = k; i-- > 0;) {
        struct found worst = {-INFINITY, -1};
        if (i < query->count) {
            worst = query->heap[0];
            replace_root(query->heap, (uint32_t)i, query->heap[i]);
        }
        scores[i] = score_of_merit(search->table->layout.metric, worst.merit);
        ids[i] = worst.id;
    }
}

void cpu_search_start(struct cpu_search_slice *slice, enum search_stage stage, struct cpu_pool *pool) {
    if (stage == SEARCH_PREPARE && slice->first_part == 0)
        cpu_pool_start(pool, prepare_query, slice, slice->search->query_count);
    else if (stage == SEARCH_SCAN && slice->parts > 0)
        cpu_pool_start(pool, scan_part, slice, slice->parts);
    else if (stage == SEARCH_ANSWER && slice->is_last)
        cpu_pool_start(pool, answer_query, slice, slice->search->query_count);
}

void cpu_search_finish(struct cpu_search *search, struct search_pass *pass) {
    pass->scored = 0;
    for (uint32_t i = 0; i < search->threads; i++)
        pass->scored += search->scanners[i].scored;
    for (uint32_t i = 0; i < search->query_count; i++)
        if (search->queries[i].is_bad)
            search_note_bad_row(search->queries[i].segment, search->queries[i].row);
}

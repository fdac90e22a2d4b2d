/* Checks a backend's tables, id for id and bit for bit, against scoring every row by the manual's procedure.
 *
 * search_check BACKEND ISA [SCALE [CASE]]. SCALE multiplies the rows and queries; CASE picks those whose
 * names contain it. Prints a line for each case, which begins "same" or "unlike". */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/search_data.h"
#include "bench/search_driver.h"
#include "daemon/backend/value_type.h"
#include "kernels/cpu/score.h"
#include "proto/arithmetic.h"

enum { ATTRIBUTES = 3, TESTS_MAX = 4, SET_MAX = 40, SEGMENTS_MAX = 128 };

struct model {
    struct backend_table_spec spec;
    struct backend_table *table;
    uint32_t slots;
    int64_t *ids, *keys;
    uint64_t *present;
    float *rows, *factors; /* as they are scored */
    float *stored;
};

struct ranked {
    float score;
    int64_t id;
    uint32_t slot;
};

struct request {
    struct search_filter filter;
    struct filter_test tests[TESTS_MAX];
    int64_t values[TESTS_MAX * SET_MAX];
};

static uint64_t state;
static uint32_t scale = 1;
static bool ascending;
static char failure[512];

static uint32_t below(uint32_t end) {
    return (uint32_t)(data_random(&state) % end);
}

static void *zeroed(size_t count, size_t bytes) {
    void *memory = calloc(count + 1, bytes);
    if (memory == NULL)
        abort();
    return memory;
}

static double squares_of(const float *values, uint32_t dim) {
    double sums[32] = {0};
    for (uint32_t i = 0; i < dim; i++)
        sums[i % 32] += (double)values[i] * values[i];
    for (int half = 16; half > 0; half /= 2)
        for (int j = 0; j < half; j++)
            sums[j] += sums[j + half];
    return sums[0];
}

#ifdef __x86_64__
__attribute__((target("fma"), no_sanitize("thread", "address", "undefined")))
#endif
static float
sum_of(bool differences, const float *query, const float *row, uint32_t dim) {
    float sums[32] = {0};
    for (uint32_t i = 0; i < dim; i++)
        sums[i % 32] = differences ? fmaf(query[i] - row[i], query[i] - row[i], sums[i % 32])
                                   : fmaf(query[i], row[i], sums[i % 32]);
    for (int half = 16; half > 0; half /= 2)
        for (int j = 0; j < half; j++)
            sums[j] += sums[j + half];
    return sums[0];
}

static void round_to(enum dtype dtype, float *values, uint32_t dim, void *narrow) {
    dtype_narrow(dtype, values, narrow, dim);
    dtype_widen(dtype, narrow, values, dim);
}

static struct model model_open(struct backend_table_spec spec, uint32_t slots) {
    spec.attribute_count = ATTRIBUTES;
    struct model model = {.spec = spec,
                          .table = driver_create(spec, 0),
                          .slots = slots,
                          .ids = zeroed(slots, sizeof(int64_t)),
                          .keys = zeroed((size_t)slots * ATTRIBUTES, sizeof(int64_t)),
                          .present = zeroed(slots, sizeof(uint64_t)),
                          .rows = zeroed((size_t)slots * spec.dim, sizeof(float)),
                          .stored = zeroed((size_t)slots * spec.dim, sizeof(float)),
                          .factors = zeroed(slots, sizeof(float))};
    memset(model.ids, 0xff, slots * sizeof(int64_t));
    return model;
}

static void model_close(struct model *model) {
    driver_backend->tables->destroy(driver_backend, model->table);
    void *arrays[] = {model->ids, model->keys, model->present, model->rows, model->stored, model->factors};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
}

static void set_vector(struct model *model, uint32_t slot, enum data_kind kind, uint64_t number,
                       void *narrow) {
    static float scratch[TABLE_DIM_MAX];
    uint32_t dim = model->spec.dim;
    float *row = model->rows + (size_t)slot * dim;
    bool cosine = model->spec.metric == METRIC_COSINE;
    data_vector(kind, false, number, dim, row);
    for (uint32_t i = 0; i < dim && cosine && kind == DATA_EXTREMES && number % 2; i++)
        row[i] *= 0x1p65F;
    round_to(model->spec.dtype, row, dim, narrow);
    memcpy(model->stored + (size_t)slot * dim, row, dim * sizeof *row);
    double squares = squares_of(row, dim);
    int shift = !cosine ? 0 : squares < 0x1p-80 ? 90 : squares > 0x1p80 ? -90 : 0;
    for (uint32_t i = 0; i < dim; i++)
        row[i] = ldexpf(row[i], shift);
    round_to(model->spec.dtype, row, dim, scratch);
    model->factors[slot] = squares > 0 ? (float)(1 / sqrt(ldexp(squares, 2 * shift))) : 0;
}

enum change { CHANGE_ALL, CHANGE_VECTORS, CHANGE_ATTRIBUTES, CHANGE_DELETE };

/* Changes slots `first` to `end`, or about one in `one_in` of them. Ids are in no order, and some are huge.
 */
static void change(struct model *model, enum change what, enum data_kind kind, uint32_t first, uint32_t end,
                   uint32_t one_in) {
    size_t most = end - first, row_bytes = model->spec.dim * dtype_bytes(model->spec.dtype);
    uint32_t *slots = zeroed(most, sizeof *slots), rows = 0;
    int64_t *ids = zeroed(most, sizeof *ids), *keys = zeroed(most * ATTRIBUTES, sizeof *keys);
    uint64_t *present = zeroed(most, sizeof *present), numbers = one_in > 1 ? 4 * below(1 << 20) : 0;
    char *vectors = zeroed(most, row_bytes);
    bool has_vectors = what <= CHANGE_VECTORS, has_keys = what == CHANGE_ALL || what == CHANGE_ATTRIBUTES;
    for (uint32_t slot = first; slot < end; slot++) {
        if (below(one_in) != 0 || (model->ids[slot] < 0 && !has_vectors))
            continue;
        if (model->ids[slot] < 0) {
            model->ids[slot] = (int64_t)below(3) << 61 | (int64_t)below(1000) << 24 | slot;
            model->present[slot] = 0;
        }
        if (what == CHANGE_DELETE || (one_in > 1 && below(16) == 0))
            model->ids[slot] = -1;
        if (has_vectors)
            set_vector(model, slot, kind, numbers + slot, vectors + rows * row_bytes);
        for (uint32_t i = 0; i < ATTRIBUTES && has_keys; i++)
            model->keys[slot * ATTRIBUTES + i] = keys[rows * ATTRIBUTES + i] = (int64_t)below(200) - 100;
        if (has_keys) {
            present[rows] = below(8);
            model->present[slot] = present[rows] |= below(8);
        }
        ids[rows] = model->ids[slot];
        slots[rows++] = slot;
    }
    struct error error;
    if (!driver_backend->tables->reserve(driver_backend, model->table, end, &error))
        abort();
    if (rows > 0)
        driver_write(&(struct table_write){model->table, rows, slots, ids, has_vectors ? vectors : NULL,
                                           has_keys ? keys : NULL, has_keys ? present : NULL});
    void *arrays[] = {slots, ids, keys, present, vectors};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
}

static int compare_keys(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static uint16_t any_target(uint32_t after, uint32_t count) {
    uint32_t target = after + 1 + below(count - after + 1);
    return target < count ? target : target == count ? FILTER_PASS : FILTER_FAIL;
}

static void make_filter(const struct model *model, struct request *request) {
    uint32_t count = 1 + below(TESTS_MAX), used = 0;
    for (uint32_t i = 0; i < count; i++) {
        struct filter_test test = {.low = INT64_MIN, .high = INT64_MAX, .first_value = used};
        test.column = below(4) == 0 ? FILTER_ID : below(ATTRIBUTES);
        test.value_count = test.column == FILTER_ID || below(3) == 0 ? 1 + below(SET_MAX) : 0;
        for (uint32_t j = 0; j < test.value_count; j++)
            request->values[used++] =
                test.column == FILTER_ID ? model->ids[below(model->slots)] : (int64_t)below(200) - 100;
        qsort(request->values + test.first_value, test.value_count, sizeof(int64_t), compare_keys);
        if (test.value_count == 0) {
            test.low = (int64_t)below(200) - 100;
            test.high = test.low + below(2) * below(150);
        }
        test.if_inside = any_target(i, count);
        do
            test.if_outside = any_target(i, count);
        while (test.if_outside == test.if_inside);
        test.if_null = any_target(i, count);
        request->tests[i] = test;
    }
    request->filter = (struct search_filter){request->tests, request->values, count, used};
}

static bool passes(const struct model *model, const struct search_filter *filter, uint32_t slot) {
    uint32_t at = filter != NULL ? 0 : FILTER_PASS;
    while (at < FILTER_PASS) {
        const struct filter_test *test = &filter->tests[at];
        bool is_id = test->column == FILTER_ID, listed = test->value_count == 0;
        int64_t key = is_id ? model->ids[slot] : model->keys[slot * ATTRIBUTES + test->column];
        for (uint32_t i = 0; i < test->value_count; i++)
            listed |= filter->values[test->first_value + i] == key;
        at = listed && key >= test->low && key <= test->high ? test->if_inside : test->if_outside;
        if (!is_id && !(model->present[slot] >> test->column & 1))
            at = test->if_null;
    }
    return at == FILTER_PASS && model->ids[slot] >= 0;
}

static int compare_ranks(const void *left, const void *right) {
    const struct ranked *a = left, *b = right;
    if (a->score != b->score)
        return (a->score < b->score) == ascending ? -1 : 1;
    return compare_keys(&a->id, &b->id);
}

/* Every row that passes, best first. Returns how many. */
static uint32_t rank_rows(const struct model *model, const struct search_segment *segment, const float *given,
                          struct ranked *ranks) {
    static float query[TABLE_DIM_MAX];
    uint32_t dim = model->spec.dim, count = 0;
    bool cosine = model->spec.metric == METRIC_COSINE;
    double squares = squares_of(given, dim);
    for (uint32_t i = 0; i < dim; i++)
        query[i] = cosine && squares > 0 ? (float)(given[i] * (1 / sqrt(squares))) : given[i];
    ascending = model->spec.metric == METRIC_L2;
    for (uint32_t slot = 0; slot < model->slots; slot++) {
        if (!passes(model, segment->filter, slot))
            continue;
        float score = sum_of(ascending, query, model->rows + (size_t)slot * dim, dim);
        score = (cosine ? fmaxf(-1, fminf(1, score * model->factors[slot])) : score) + 0.0F;
        if (!segment->has_threshold ||
            (ascending ? score <= segment->threshold : score >= segment->threshold))
            ranks[count++] = (struct ranked){score, model->ids[slot], slot};
    }
    qsort(ranks, count, sizeof *ranks, compare_ranks);
    return count;
}

static void *host_of(struct buffer_ref ref) {
    return (char *)ref.buffer->host + ref.offset;
}

static void widen_query(const struct model *model, const struct search_segment *segment, uint32_t row,
                        float *query) {
    size_t row_bytes = model->spec.dim * dtype_bytes(segment->dtype);
    dtype_widen(segment->dtype, (char *)host_of(segment->queries) + row * row_bytes, query, model->spec.dim);
}

static bool same_bits(float a, float b) {
    return a == b && signbit(a) == signbit(b);
}

static void compare_row(const struct model *model, const struct search_segment *segment, uint32_t row,
                        struct ranked *ranks) {
    static float query[TABLE_DIM_MAX];
    const struct backend_table_spec *spec = &model->spec;
    widen_query(model, segment, row, query);
    uint32_t count = isnan(query[0]) ? 0 : rank_rows(model, segment, query, ranks);
    const float *scores = (float *)host_of(segment->scores) + (size_t)row * segment->k;
    const int64_t *ids = (int64_t *)host_of(segment->ids) + (size_t)row * segment->k;
    for (uint32_t i = 0; i < segment->k && failure[0] == '\0'; i++) {
        struct ranked wanted = {spec->metric == METRIC_L2 ? INFINITY : -INFINITY, -1, 0};
        float reference = wanted.score;
        if (i < count) {
            wanted = ranks[i];
            reference = i > 0 ? wanted.score
                              : score_reference(spec->metric, value_type_of(spec->dtype), spec->dim, query,
                                                model->stored + (size_t)wanted.slot * spec->dim);
        }
        if (ids[i] != wanted.id || !same_bits(scores[i], wanted.score) || !same_bits(reference, wanted.score))
            (void)snprintf(failure, sizeof failure,
                           "query %u of %u, k %u, %s filter, %s threshold, %u rows pass; place %u wants id "
                           "%" PRIx64 " (slot %u) at %a, and has %" PRIx64 " at %a; score_reference gives %a",
                           row, segment->rows, segment->k, segment->filter != NULL ? "a" : "no",
                           segment->has_threshold ? "a" : "no", count, i, wanted.id, wanted.slot,
                           wanted.score, ids[i], scores[i], reference);
    }
}

struct batch {
    enum data_kind kind;
    uint32_t queries;
    uint32_t k;  /* 0 for requests with all sorts of k, filters, thresholds and bad queries */
    bool sparse; /* compare only about one query in eight */
};

static void make_queries(const struct model *model, struct batch batch, struct search_segment *segment,
                         struct ranked *ranks) {
    static float query[TABLE_DIM_MAX];
    uint32_t dim = model->spec.dim;
    bool spoiled = batch.k == 0 && below(16) == 0;
    for (uint32_t row = 0; row < segment->rows; row++) {
        data_vector(batch.kind, below(8) != 0, below(model->slots), dim, query);
        if (spoiled && row >= segment->rows / 2)
            query[0] = NAN;
        dtype_narrow(segment->dtype, query,
                     (char *)host_of(segment->queries) + (size_t)row * dim * dtype_bytes(segment->dtype),
                     dim);
    }
    if (batch.k != 0 || spoiled || below(4) != 0)
        return;
    widen_query(model, segment, 0, query);
    uint32_t count = rank_rows(model, segment, query, ranks);
    segment->has_threshold = count > 0;
    segment->threshold = ranks[count > 0 ? below(least(count, 2 * segment->k)) : 0].score;
}

/* Returns the share of the pairs that had to be scored. */
static double search(const struct model *model, struct batch batch) {
    static struct request requests[SEGMENTS_MAX];
    static const uint32_t ks[] = {1, 1, 2, 10, 10, 10, 33, 100, 129, 700};
    struct search_segment segments[SEGMENTS_MAX];
    size_t most_k = batch.k != 0 ? batch.k : 700, query_bytes = model->spec.dim * sizeof(float);
    struct backend_buffer queries = driver_buffer(batch.queries * query_bytes);
    struct backend_buffer scores = driver_buffer(batch.queries * most_k * sizeof(float));
    struct backend_buffer ids = driver_buffer(batch.queries * most_k * sizeof(int64_t));
    struct ranked *ranks = zeroed(model->slots, sizeof *ranks);
    uint32_t count = 0;
    for (size_t done = 0, results = 0; done < batch.queries; count++) {
        struct search_segment *segment = &segments[count];
        *segment = (struct search_segment){.queries = {&queries, done * query_bytes},
                                           .scores = {&scores, results * sizeof(float)},
                                           .ids = {&ids, results * sizeof(int64_t)},
                                           .rows = batch.queries - done,
                                           .k = batch.k != 0 ? batch.k : ks[below(COUNT_OF(ks))],
                                           .dtype = below(2) ? DTYPE_F32 : model->spec.dtype};
        if (batch.k == 0 && count + 1 < SEGMENTS_MAX)
            segment->rows = least(segment->rows, 1 + below(1 + batch.queries / 8));
        make_filter(model, &requests[count]);
        if (batch.k == 0 && below(3) != 0)
            segment->filter = &requests[below(4) != 0 ? count : 0].filter;
        make_queries(model, batch, segment, ranks);
        done += segment->rows;
        results += (size_t)segment->rows * segment->k;
    }
    uint64_t scored = driver_search(model->table, model->spec.dim, segments, count);
    for (struct search_segment *segment = segments; segment < segments + count; segment++) {
        static float last[TABLE_DIM_MAX];
        widen_query(model, segment, segment->rows - 1, last);
        if (failure[0] == '\0' && segment->bad_row != (isnan(last[0]) ? (int32_t)segment->rows / 2 : -1))
            (void)snprintf(failure, sizeof failure, "bad_row is %d of %u", segment->bad_row, segment->rows);
        for (uint32_t row = 0; row < segment->rows && failure[0] == '\0'; row++)
            if (!batch.sparse || below(8) == 0)
                compare_row(model, segment, row, ranks);
    }
    free(ranks);
    driver_free(&queries);
    driver_free(&scores);
    driver_free(&ids);
    return (double)scored / batch.queries / model->slots;
}

/* Searches while the table grows, and between every sort of change. */
static double check_changes(struct backend_table_spec spec, enum data_kind kind) {
    uint32_t slots = (1000 + below(500)) * scale;
    struct model model = model_open(spec, slots);
    search(&model, (struct batch){kind, 1, 3, false});
    change(&model, CHANGE_ALL, kind, 0, 40, 1);
    search(&model, (struct batch){kind, 2, 0, false});
    change(&model, CHANGE_ALL, kind, 40, slots, 1);
    search(&model, (struct batch){kind, 1, 10, false});
    double share = search(&model, (struct batch){kind, scale > 1 ? 150 : 7, 5, scale > 1});
    if (scale > 1)
        search(&model, (struct batch){kind, 9 + below(24), 0, true});
    change(&model, CHANGE_DELETE, kind, 0, slots, 3);
    change(&model, CHANGE_ATTRIBUTES, kind, 0, slots, 5);
    search(&model, (struct batch){kind, scale > 1 ? 40 : 4, 0, scale > 1});
    change(&model, CHANGE_VECTORS, below(2) ? kind : DATA_COMMON, 0, slots, 2 + below(8));
    search(&model, (struct batch){kind, scale > 1 ? 130 : 8, 0, scale > 1});
    model_close(&model);
    return share;
}

/* A GPU has a kernel for each power of two of queries, and takes the larger ones only for long rounds. */
static double check_batches(struct backend_table_spec spec, enum data_kind kind) {
    static const uint32_t counts[] = {12, 30, 60, 300};
    struct model model = model_open(spec, 10000 * scale);
    change(&model, CHANGE_ALL, kind, 0, model.slots, 1);
    double share = 0;
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        share = search(&model, (struct batch){kind, counts[i], 10, true});
    change(&model, CHANGE_DELETE, kind, 0, model.slots, 50);
    search(&model, (struct batch){kind, scale > 1 ? 400 : 20, 0, true});
    model_close(&model);
    return share;
}

/* A table whose rows all move elsewhere must be screened as well as before. */
static double check_drift(struct backend_table_spec spec, enum data_kind kind) {
    struct model model = model_open(spec, 20000);
    change(&model, CHANGE_ALL, DATA_GAUSSIAN, 0, model.slots, 1);
    for (uint32_t first = 0; first < model.slots; first += 500)
        change(&model, CHANGE_VECTORS, kind, first, first + 500, 1);
    double share = search(&model, (struct batch){kind, 4, 3, false});
    if (failure[0] == '\0' && share > 0.05)
        (void)snprintf(failure, sizeof failure, "the screen rules out too little");
    model_close(&model);
    return share;
}

/* More than one piece, the greatest k, and more queries than a pass takes. */
static double check_limits(struct backend_table_spec spec, enum data_kind kind) {
    struct model model = model_open(spec, spec.dim == TABLE_DIM_MAX ? 300 : 70000);
    change(&model, CHANGE_ALL, kind, 0, 200, 1);
    search(&model, (struct batch){kind, spec.dim == TABLE_DIM_MAX ? 20 : 2100, 2, true});
    change(&model, CHANGE_ALL, kind, 200, model.slots, 1);
    search(&model, (struct batch){kind, scale > 1 ? 5 : 1, SEARCH_K_MAX, false});
    double share = search(&model, (struct batch){kind, 1, 3000, false});
    if (scale > 1)
        search(&model, (struct batch){kind, 1100, 0, true});
    model_close(&model);
    return share;
}

static bool run(const char *pattern, const char *name,
                double (*check)(struct backend_table_spec, enum data_kind), struct backend_table_spec spec,
                enum data_kind kind) {
    static const char *const metrics[] = {"dot", "cosine", "l2"};
    char title[128];
    (void)snprintf(title, sizeof title, "%s %s %s %s dim %u%s", name, data_names[kind], metrics[spec.metric],
                   dtype_name(spec.dtype), spec.dim, spec.unscreened ? " unscreened" : "");
    if (strstr(title, pattern) == NULL)
        return true;
    state = (uint64_t)spec.dim << 16 | kind << 8 | spec.metric << 4 | spec.dtype;
    failure[0] = '\0';
    driver_repeats = 0;
    double share = check(spec, kind);
    printf("%s: %s (%.1f%% scored, %u repeats) %s\n", failure[0] == '\0' ? "same" : "unlike", title,
           100 * share, driver_repeats, failure);
    (void)fflush(stdout);
    return failure[0] == '\0';
}

int main(int argc, char **argv) {
    static const uint32_t dims[] = {1, 3, 31, 32, 48, 64, 65, 100, 128, 200, 330};
    /* By metric. A GPU screens no row of 8 values. */
    static const uint32_t batch_dims[] = {300, 100, 256}, limit_dims[] = {40, TABLE_DIM_MAX, 8};
    if (argc < 3) {
        (void)fputs("usage: search_check BACKEND ISA [SCALE [CASE]]\n", stderr);
        return 2;
    }
    scale = argc > 3 ? (uint32_t)strtoul(argv[3], NULL, 10) : 1;
    const char *pattern = argc > 4 ? argv[4] : "";
    driver_open(argv[1], argv[2], 2);
    bool same = true;
    for (enum metric metric = METRIC_DOT; metric <= METRIC_L2; metric++) {
        for (enum data_kind kind = 0; kind < DATA_KINDS; kind++) {
            for (uint32_t i = 0; i < 2; i++) {
                uint32_t turn = 20 * metric + 2 * kind + i; /* a kind has other widths under each metric */
                struct backend_table_spec spec = {.dim = dims[turn * 5 % COUNT_OF(dims)], .metric = metric};
                spec.dtype = i == 0                                   ? DTYPE_F32
                             : turn % 4 == 1 && kind != DATA_EXTREMES ? DTYPE_F16
                                                                      : DTYPE_BF16;
                if (kind == DATA_ALIGNED)
                    spec = (struct backend_table_spec){.dim = 64 << i, .metric = metric, .dtype = DTYPE_F32};
                spec.unscreened = kind < DATA_OFFSET && turn % 3 == 0;
                same &= run(pattern, "changes", check_changes, spec, kind);
            }
        }
        struct backend_table_spec spec = {.dim = 64, .metric = metric, .dtype = DTYPE_F32};
        same &= run(pattern, "drift", check_drift, spec, metric == METRIC_L2 ? DATA_OFFSET : DATA_COMMON);
        spec.dim = batch_dims[metric];
        same &=
            run(pattern, "batches", check_batches, spec, metric == METRIC_L2 ? DATA_OFFSET : DATA_CLUSTERED);
        spec = (struct backend_table_spec){limit_dims[metric], DTYPE_F16, metric, 0, false};
        same &=
            run(pattern, "limits", check_limits, spec, metric == METRIC_L2 ? DATA_DUPLICATES : DATA_GAUSSIAN);
    }
    driver_close();
    return !same;
}

/* Times searches of one table at the backend, from queries in host memory to answers there.
 *
 * search_time BACKEND THREADS DATA ROWS DIM DTYPE METRIC CASE...
 * DATA is a kind from search_data.h, or a file of f32 vectors: ROWS rows, then at least one query. A `-`
 * before METRIC makes the table without the screen. A CASE is QUERIES,K[,SHARE[,FILTERS]]: the queries are
 * dealt to FILTERS different filters, each of which passes SHARE of the rows. Prints a line of JSON for each
 * case. */
#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bench/search_data.h"
#include "bench/search_driver.h"
#include "proto/arithmetic.h"
#include "proto/clock.h"

enum { KEYS = 1000000, WRITE_VALUES = 32 << 20, MAKERS = 16, QUERY_SETS = 8, RUNS_MIN = 5, RUNS_MAX = 201 };
static const uint64_t patience_ns = 150000000;

static struct backend_table_spec spec = {.attribute_count = 1};
static uint32_t rows;
static enum data_kind kind;
static const float *file; /* or NULL for `kind` */
static size_t file_queries;

static uint32_t find(const char *name, const char *const *names, uint32_t count) {
    uint32_t i = 0;
    while (i < count && strcmp(name, names[i]) != 0)
        i++;
    return i;
}

static void open_data(const char *name, uint32_t dim) {
    kind = find(name, data_names, DATA_KINDS);
    if (kind < DATA_KINDS)
        return;
    int fd = open(name, O_RDONLY);
    off_t bytes = lseek(fd, 0, SEEK_END);
    if (bytes < 0 || (file = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, fd, 0)) == MAP_FAILED)
        err(1, "%s", name);
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): errx does not return
    size_t vectors = bytes / sizeof(float) / dim;
    if (vectors <= rows)
        errx(1, "%s has %zu vectors, which leaves no query", name, vectors);
    file_queries = vectors - rows;
}

static void make_vector(bool is_query, size_t number, char *to) {
    float values[TABLE_DIM_MAX];
    if (file == NULL)
        data_vector(kind, is_query, number, spec.dim, values);
    size_t place = is_query && file != NULL ? rows + number % file_queries : number;
    dtype_narrow(spec.dtype, file != NULL ? file + place * spec.dim : values, to, spec.dim);
}

struct maker {
    pthread_t thread;
    uint32_t first, end;
    char *to;
};

static void *make_rows(void *context) {
    const struct maker *maker = context;
    for (uint32_t row = maker->first; row < maker->end; row++)
        make_vector(false, row,
                    maker->to + (size_t)(row - maker->first) * spec.dim * dtype_bytes(spec.dtype));
    return NULL;
}

/* Each row has one attribute, at random below KEYS. Returns the seconds that the backend took. */
static double fill(struct backend_table *table) {
    size_t most = WRITE_VALUES / (spec.dim + 32ULL), row_bytes = spec.dim * dtype_bytes(spec.dtype);
    uint32_t *slots = malloc(most * sizeof *slots);
    int64_t *ids = malloc(most * sizeof *ids), *keys = malloc(most * sizeof *keys);
    uint64_t *present = malloc(most * sizeof *present), state = 0, spent_ns = 0;
    // NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): dim is not 0
    char *vectors = malloc(most * row_bytes);
    if (slots == NULL || ids == NULL || keys == NULL || present == NULL || vectors == NULL)
        errx(1, "out of memory");
    make_vector(false, 0, vectors); /* the first sets the generator up */
    for (uint32_t first = 0, count; first < rows; first += count) {
        count = (uint32_t)least(most, rows - first);
        struct maker makers[MAKERS];
        for (uint32_t i = 0; i < MAKERS; i++) {
            uint32_t start = count * i / MAKERS;
            makers[i] = (struct maker){0, first + start, first + count * (i + 1) / MAKERS,
                                       vectors + start * row_bytes};
            if (pthread_create(&makers[i].thread, NULL, make_rows, &makers[i]) != 0)
                errx(1, "cannot start a thread");
        }
        for (uint32_t i = 0; i < count; i++) {
            ids[i] = slots[i] = first + i;
            keys[i] = (int64_t)(data_random(&state) % KEYS);
            present[i] = 1;
        }
        for (uint32_t i = 0; i < MAKERS; i++)
            pthread_join(makers[i].thread, NULL);
        uint64_t start_ns = clock_now_ns();
        driver_write(&(struct table_write){table, count, slots, ids, vectors, keys, present});
        spent_ns += clock_now_ns() - start_ns;
    }
    void *arrays[] = {slots, ids, keys, present, vectors};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    return (double)spent_ns / 1e9;
}

struct search_case {
    uint32_t queries, k, filters;
    double share;
};

static struct search_case parse_case(const char *text) {
    double fields[4] = {0, 0, 1, 1};
    size_t count = 0;
    for (char *end = NULL; count < COUNT_OF(fields) && (end == NULL || *end == ','); count++)
        fields[count] = strtod(end == NULL ? text : end + 1, &end);
    struct search_case wanted = {(uint32_t)fields[0], (uint32_t)fields[1],
                                 count > 2 ? (uint32_t)fields[3] : 0, fields[2]};
    if (wanted.queries == 0 || wanted.k == 0 || wanted.k > SEARCH_K_MAX ||
        wanted.filters > least(wanted.queries, SEARCH_PASS_QUERIES))
        errx(2, "wanted QUERIES,K[,SHARE[,FILTERS]], got %s", text);
    return wanted;
}

static int compare_times(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void time_case(struct backend_table *table, const char *text, double fill_s) {
    static struct search_segment segments[SEARCH_PASS_QUERIES];
    static struct search_filter filters[SEARCH_PASS_QUERIES];
    static struct filter_test tests[SEARCH_PASS_QUERIES];
    struct search_case wanted = parse_case(text);
    size_t row_bytes = spec.dim * dtype_bytes(spec.dtype), results = (size_t)wanted.queries * wanted.k;
    struct backend_buffer queries = driver_buffer(row_bytes * QUERY_SETS * wanted.queries);
    struct backend_buffer scores = driver_buffer(results * sizeof(float)),
                          ids = driver_buffer(results * sizeof(int64_t));
    for (size_t i = 0; i < (size_t)QUERY_SETS * wanted.queries; i++)
        make_vector(true, i, (char *)queries.host + i * row_bytes);

    uint32_t count = wanted.filters > 0 ? wanted.filters : 1, runs = 0;
    uint64_t times[RUNS_MAX], scored = 0, spent_ns = 0, checksum = 0;
    driver_repeats = 0;
    for (; runs < RUNS_MAX && (runs < RUNS_MIN || spent_ns < patience_ns); spent_ns += times[runs++]) {
        for (size_t i = 0; i < count; i++) {
            size_t first = wanted.queries * i / count;
            int64_t width = (int64_t)(wanted.share * KEYS), low = (KEYS - width) * (int64_t)i / count;
            tests[i] =
                (struct filter_test){low, low + width - 1, 0, 0, 0, FILTER_PASS, FILTER_FAIL, FILTER_FAIL};
            filters[i] = (struct search_filter){.tests = &tests[i], .test_count = 1};
            segments[i] = (struct search_segment){
                .queries = {&queries, ((size_t)(runs % QUERY_SETS) * wanted.queries + first) * row_bytes},
                .scores = {&scores, first * wanted.k * sizeof(float)},
                .ids = {&ids, first * wanted.k * sizeof(int64_t)},
                .rows = (uint32_t)(wanted.queries * (i + 1) / count - first),
                .k = wanted.k,
                .dtype = spec.dtype,
                .filter = wanted.filters > 0 ? &filters[i] : NULL};
        }
        uint64_t start_ns = clock_now_ns();
        scored += driver_search(table, spec.dim, segments, count);
        times[runs] = clock_now_ns() - start_ns;
        for (size_t i = 0; i < results && runs == 0; i++)
            checksum = checksum * 31 + (uint64_t)((int64_t *)ids.host)[i] + ((uint32_t *)scores.host)[i];
    }
    qsort(times, runs, sizeof *times, compare_times);
    uint64_t median_ns = times[runs / 2];
    printf("{\"case\": \"%s\", \"us\": %.1f, \"scored\": %.0f, \"repeats\": %.2f, \"checksum\": \"%08" PRIx32
           "\", \"bytes\": %" PRIu64 ", \"fill_s\": %.2f}\n",
           text, (double)median_ns / 1e3, (double)scored / runs / wanted.queries,
           (double)driver_repeats / runs, (uint32_t)checksum, driver_backend->tables->bytes(table), fill_s);
    (void)fflush(stdout);
    driver_free(&queries);
    driver_free(&scores);
    driver_free(&ids);
}

int main(int argc, char **argv) {
    static const char *const metrics[] = {"dot", "cosine", "l2"};
    const char *usage = "usage: search_time BACKEND THREADS DATA ROWS DIM DTYPE METRIC CASE...";
    if (argc < 9)
        errx(2, "%s", usage);
    rows = (uint32_t)strtoul(argv[4], NULL, 10);
    spec.dim = (uint32_t)strtoul(argv[5], NULL, 10);
    spec.unscreened = argv[7][0] == '-';
    spec.metric = find(argv[7] + spec.unscreened, metrics, COUNT_OF(metrics));
    if (spec.dim == 0 || spec.dim > TABLE_DIM_MAX || !dtype_parse(argv[6], &spec.dtype) ||
        spec.metric >= COUNT_OF(metrics))
        errx(2, "%s", usage);
    open_data(argv[3], spec.dim);
    driver_open(argv[1], "auto", (int)strtol(argv[2], NULL, 10));
    struct backend_table *table = driver_create(spec, rows);
    double fill_s = fill(table);
    for (int i = 8; i < argc; i++)
        time_case(table, argv[i], fill_s);
    driver_backend->tables->destroy(driver_backend, table);
    driver_close();
    return 0;
}

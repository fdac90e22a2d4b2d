/* Times the CPU backend beside OpenBLAS on the reference matrix and the same cores; prints one JSON object.
 * The backend takes f16 rows and weights, as it does in the daemon; OpenBLAS takes the same values as f32.
 *
 * usage: cpu_peer [THREADS [ISA]] */
#include <cblas.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/backend/cpu/cpu.h"
#include "daemon/core/batcher.h"
#include "daemon/core/probe.h"
#include "daemon/support/core_limit.h"
#include "kernels/cpu/accumulate.h"
#include "proto/clock.h"
#include "proto/random_matrix.h"

enum { N = 2048, K = 4096, MOST_ROWS = 256, ROUNDS = 3, MOST_CALLS = 101, SETTLE_US = 150 * 1000 };

struct bench {
    struct backend *backend;
    struct batcher *batcher;
    struct matrix matrix;
    struct internal_request internal;
    uint32_t rows;
    bool done;
    float a[MOST_ROWS * K], b[N * K], c[MOST_ROWS * N];
    uint16_t a_f16[MOST_ROWS * K], b_f16[N * K];
};

static void fill(uint64_t seed, size_t rows, float *values, uint16_t *rounded) {
    for (size_t row = 0; row < rows; row++)
        random_matrix_row(seed, row, K, values + row * K);
    dtype_narrow(DTYPE_F16, values, rounded, rows * K);
    dtype_widen(DTYPE_F16, rounded, values, rows * K);
}

static bool load(struct bench *bench, const struct backend_config *config, struct error *error) {
    if (!cpu_backend_open(config, &bench->backend, error))
        return false;
    struct backend *backend = bench->backend;
    struct backend_matrix_spec spec = {.n = N, .k = K, .dtype = DTYPE_F16};
    fill(0, N, bench->b, bench->b_f16);
    fill(1, MOST_ROWS, bench->a, bench->a_f16);
    bench->matrix = (struct matrix){.n = N, .k = K, .dtype = DTYPE_F16};
    bench->batcher = batcher_create(backend, 0, 0);
    if (bench->batcher == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the batcher");
    return backend->ops->matrix_create(backend, &spec, &bench->matrix.storage, error) &&
           backend->ops->matrix_upload(backend, bench->matrix.storage, 0, N, bench->b_f16, error) &&
           backend->ops->matrix_plan(backend, bench->matrix.storage, error);
}

static void on_done(struct request *request) {
    CONTAINER_OF(request, struct bench, internal.request)->done = true;
}

static void run_backend(struct bench *bench) {
    struct backend *backend = bench->backend;
    struct error error;
    bench->done = false;
    bench->internal.request.done = on_done;
    batcher_add(bench->batcher, &bench->internal.request, 0);
    while (!bench->done) {
        for (const struct slice *slice; (slice = batcher_next(bench->batcher, 0)) != NULL;)
            backend->ops->submit(backend, slice);
        for (int completed = backend->ops->poll(backend, 0, &error); completed > 0; completed--)
            batcher_complete(bench->batcher, 0);
    }
}

static void run_openblas(struct bench *bench) {
    if (bench->rows == 1)
        cblas_sgemv(CblasRowMajor, CblasNoTrans, N, K, 1, bench->b, K, bench->a, 1, 0, bench->c, 1);
    else
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)bench->rows, N, K, 1, bench->a, K, bench->b,
                    K, 0, bench->c, N);
}

static int compare_times(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double median_us(struct bench *bench, void (*run)(struct bench *)) {
    double times_us[MOST_CALLS];
    size_t calls = bench->rows <= 16 ? MOST_CALLS : 9;
    usleep(SETTLE_US); /* until the other side's threads have stopped spinning */
    for (size_t i = 0; i < calls; i++) {
        uint64_t start_ns = clock_now_ns();
        run(bench);
        times_us[i] = (double)(clock_now_ns() - start_ns) / 1000;
    }
    qsort(times_us, calls, sizeof *times_us, compare_times);
    return times_us[calls / 2];
}

/* Each side's time is its best median over a few alternating rounds. */
static bool compare(struct bench *bench, uint32_t rows, json_t *results, struct error *error) {
    if (!internal_request_prepare(&bench->internal, bench->backend, &bench->matrix, DTYPE_F16, rows, error))
        return false;
    memcpy(bench->internal.a, bench->a_f16, sizeof(uint16_t) * rows * K);
    bench->rows = rows;
    double ours_us = INFINITY;
    double theirs_us = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        ours_us = fmin(ours_us, median_us(bench, run_backend));
        theirs_us = fmin(theirs_us, median_us(bench, run_openblas));
    }
    for (size_t i = 0; i < (size_t)rows * N; i++) {
        if (!(fabsf(bench->internal.c[i] - bench->c[i]) <= 0.01F))
            return error_set(error, STATUS_DEVICE_FAILED, "at M=%u, value %zu is %g, but %g by OpenBLAS",
                             rows, i, bench->internal.c[i], bench->c[i]);
    }
    json_array_append_new(results, json_pack("{s:i, s:s, s:f, s:f, s:f}", "m", (int)rows, "peer",
                                             rows == 1 ? "sgemv" : "sgemm", "ours_us", ours_us, "openblas_us",
                                             theirs_us, "speed_ratio", theirs_us / ours_us));
    return true;
}

/* The core to ask of OpenBLAS so that it has the instructions that the backend has; NULL if it does already.
 */
static const char *better_openblas_core(const char *isa) {
    const char *core = openblas_get_corename();
    bool has_avx512 = strstr("SkylakeX Cooperlake SapphireRapids", core) != NULL;
    bool has_avx2 = has_avx512 || strstr("Haswell Zen", core) != NULL;
    if (strcmp(isa, "avx512") == 0 && !has_avx512)
        return "SkylakeX";
    return strcmp(isa, "avx2") == 0 && !has_avx2 ? "Haswell" : NULL;
}

/* OpenBLAS takes a processor newer than itself for an old one, or is told to by the environment, which it
 * reads only as it loads. Its serial builds ignore the number of threads. Each would flatter the backend. */
static bool prepare_openblas(const struct backend_config *config, char **argv, struct error *error) {
    const struct accumulator *ours = accumulator_find(config->cpu_isa);
    const char *core = ours != NULL ? better_openblas_core(ours->name) : NULL;
    const char *asked = getenv("OPENBLAS_CORETYPE");
    if (core != NULL && (asked == NULL || strcmp(asked, core) != 0) &&
        setenv("OPENBLAS_CORETYPE", core, 1) == 0)
        execv("/proc/self/exe", argv);
    if (core != NULL)
        return error_set(error, STATUS_BAD_REQUEST,
                         "OpenBLAS keeps to its %s kernels against our %s; install a build with DYNAMIC_ARCH",
                         openblas_get_corename(), ours->name);
    openblas_set_num_threads(config->cpu_threads);
    return openblas_get_num_threads() == config->cpu_threads ||
           error_set(error, STATUS_BAD_REQUEST,
                     "OpenBLAS runs %d threads against our %d; install a threaded build, or ask for fewer",
                     openblas_get_num_threads(), config->cpu_threads);
}

int main(int argc, char **argv) {
    static const uint32_t heights[] = {1, 16, MOST_ROWS};
    static struct bench bench;
    int threads = argc > 1 ? (int)strtol(argv[1], NULL, 10) : (int)core_limit_count();
    if (threads < 1 || threads > 1024 || argc > 3) {
        fputs("usage: cpu_peer [THREADS [auto|avx512|avx2|portable]]\n", stderr);
        return 2;
    }
    struct backend_config config = {
        .spin_us = 2000, .cpu_threads = threads, .cpu_isa = argc > 2 ? argv[2] : "auto"};

    struct error error;
    json_t *results = json_array();
    bool ok = prepare_openblas(&config, argv, &error) && load(&bench, &config, &error);
    for (size_t i = 0; ok && i < COUNT_OF(heights); i++)
        ok = compare(&bench, heights[i], results, &error);
    if (!ok) {
        fprintf(stderr, "cpu_peer: %s\n", error.message);
        return 1;
    }
    json_t *report =
        json_pack("{s:i, s:i, s:i, s:s, s:s, s:o}", "n", N, "k", K, "threads", threads, "device",
                  bench.backend->info.device, "openblas", openblas_get_config(), "runs", results);
    json_dumpf(report, stdout, JSON_REAL_PRECISION(5));
    putchar('\n');
    json_decref(report);
    return 0;
}

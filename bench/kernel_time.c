/* Kernel time: what the plan runs for one unsliced batch that is already on the device, beside the fastest of
 * all the algorithms that cuBLASLt offers for that exact height, split-K ones included. Calls do not overlap.
 * A daemon's plan ends at its tallest pass; for a batch beyond that, the same planner makes the steps that it
 * would need, at the same spacing.
 *
 *   kernel_time --shapes NxK,... --heights M,... [--cold] [--verbose]
 *
 * Prints a JSON list. With --cold, successive calls use different copies of B, so that it comes from HBM. */
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/backend/cuda/sizing.h"

enum {
    LIST_MAX = 128,
    PEER_WORKSPACE_BYTES = 64 << 20,
    COLD_BYTES = 192 << 20,
    ROUNDS = 9,
    PADDING_ROWS = 1024
};

struct bench {
    struct gpu gpu;
    struct kernels kernels;
    struct planner planner;
    cublasLtHandle_t cublas;
    bool cold;
    uint64_t peer_workspace;
    struct error error;

    struct tuner tuner;
    const struct method *method;
    uint64_t copies; /* of B */
    size_t b_bytes;
    int copy_count; /* in use at this height */
    uint32_t rows;
    struct cublas_call *peer;
    int algorithm;
};

static struct product product_for(const struct bench *bench, int call) {
    struct product product = tuner_product(&bench->tuner, bench->rows);
    product.b = bench->copies + (size_t)(call % bench->copy_count) * bench->b_bytes;
    return product;
}

static cudaError_t run_plan(void *context, int call, cudaStream_t stream) {
    const struct bench *bench = context;
    struct product product = product_for(bench, call);
    return method_launch(&bench->gpu, bench->method, &product, stream);
}

static cudaError_t run_peer(void *context, int call, cudaStream_t stream) {
    const struct bench *bench = context;
    struct product product = product_for(bench, call);
    return cublas_run(bench->peer, bench->algorithm, product.a, product.b, product.finish.rows.first.c,
                      bench->peer_workspace, stream);
}

/* One contender's times, in ascending order. */
struct times {
    float us[ROUNDS];
    int count;
};

static float median_us(const struct times *times) {
    return times->us[(times->count - 1) / 2];
}

static bool time_once(struct bench *bench, tuner_work *work, struct times *times) {
    int calls = MAX(tuner_long_run(&bench->tuner, bench->rows), bench->copy_count);
    float time_us = 0;
    if (!tuner_time(&bench->tuner, work, bench, calls, 1, &time_us, &bench->error))
        return false;
    int place = times->count++;
    for (; place > 0 && times->us[place - 1] > time_us; place--)
        times->us[place] = times->us[place - 1];
    times->us[place] = time_us;
    return true;
}

struct outcome {
    struct times ours, peers[LT_ALGORITHMS_MAX];
    int winner;         /* by its median */
    float peer_best_us; /* the best round of any */
};

/* The contenders take turns. After half of the rounds, algorithms whose best is a tenth behind drop out. */
static bool race(struct bench *bench, struct outcome *outcome) {
    *outcome = (struct outcome){.peer_best_us = INFINITY};
    for (int round = 0; round < ROUNDS; round++) {
        if (!time_once(bench, run_plan, &outcome->ours))
            return false;
        for (bench->algorithm = 0; bench->algorithm < bench->peer->count; bench->algorithm++) {
            struct times *peer = &outcome->peers[bench->algorithm];
            bool is_in = round < ROUNDS / 2 || peer->us[0] <= 1.1F * outcome->peer_best_us;
            if (is_in && !time_once(bench, run_peer, peer))
                return false;
            outcome->peer_best_us = fminf(outcome->peer_best_us, peer->us[0]);
        }
    }
    for (int i = 0; i < bench->peer->count; i++)
        if (median_us(&outcome->peers[i]) < median_us(&outcome->peers[outcome->winner]))
            outcome->winner = i;
    return true;
}

static bool check_ours(struct bench *bench) {
    const struct cublas_call *cublas = bench->method->cublas;
    bool same = false;
    return tuner_check(&bench->tuner, bench->method, cublas != NULL ? cublas->shape.rows : bench->rows, &same,
                       &bench->error) &&
           (same || error_set(&bench->error, STATUS_DEVICE_FAILED, "wrong bits at %u rows", bench->rows));
}

static const char *truth(bool value) {
    return value ? "true" : "false";
}

static bool measure(struct bench *bench, const char *separator) {
    const struct padded_shape *shape = &bench->tuner.shape;
    bench->peer =
        cublas_call_create(bench->cublas, (struct cublas_shape){.rows = bench->rows,
                                                                .columns = shape->columns,
                                                                .pitch = shape_k(*shape),
                                                                .dtype = shape->dtype,
                                                                .workspace_bytes = PEER_WORKSPACE_BYTES});
    if (bench->peer == NULL)
        return error_set(&bench->error, STATUS_BAD_REQUEST, "cuBLASLt offers nothing for %u rows",
                         bench->rows);
    struct outcome outcome;
    bool same_bits = false;
    bool timed =
        check_ours(bench) && race(bench, &outcome) &&
        tuner_check(&bench->tuner, &(struct method){.cublas = bench->peer, .algorithm = outcome.winner},
                    bench->rows, &same_bits, &bench->error);
    cublas_call_free(bench->peer);

    char name[METHOD_NAME_BYTES];
    if (timed)
        printf("%s{\"n\":%u,\"k\":%u,\"m\":%u,\"cold\":%s,\"ours_us\":%.2f,\"cublaslt_us\":%.2f,"
               "\"ours_best_us\":%.2f,\"cublaslt_best_us\":%.2f,\"cublaslt_has_our_bits\":%s,"
               "\"is_one_pass\":%s,\"kernel\":\"%s\"}",
               separator, shape->columns, shape_k(*shape), bench->rows, truth(bench->cold),
               median_us(&outcome.ours), median_us(&outcome.peers[outcome.winner]), outcome.ours.us[0],
               outcome.peer_best_us, truth(same_bits), truth(bench->rows <= sizing_rows_max(*shape)),
               method_name(bench->method, name));
    return timed;
}

/* Enough copies of B to turn the cache over several times. An A that overflows the cache does part of that.
 */
static int copies_for(const struct bench *bench, uint32_t rows) {
    size_t a_bytes = (size_t)rows * bench->tuner.shape.row_bytes;
    return bench->cold ? (int)(COLD_BYTES / (bench->b_bytes + (a_bytes > COLD_BYTES / 4 ? a_bytes : 0)) + 1)
                       : 1;
}

/* As in the daemon, a small result is written to its place by one of our kernels, even if cuBLASLt is
 * quicker. */
static bool measure_height(struct bench *bench, const struct plan *plan, uint32_t rows,
                           const char *separator) {
    struct padded_shape shape = bench->tuner.shape;
    struct plan *unsliced = NULL;
    if (rows > sizing_rows_max(shape) &&
        !planner_get_unsliced(&bench->planner, shape, rows, &unsliced, &bench->error))
        return false;
    plan = unsliced != NULL ? unsliced : plan;
    bench->rows = rows;
    bench->copy_count = copies_for(bench, rows);
    bench->method =
        sizing_is_direct(rows, 2ULL * shape.columns) ? plan_own(plan, rows) : plan_fastest(plan, rows);
    bool measured = measure(bench, separator);
    planner_put(&bench->planner, unsliced);
    return measured;
}

static bool measure_shape(struct bench *bench, uint32_t n, uint32_t k, const uint32_t *heights,
                          size_t count) {
    static const char *separator = "[\n";
    struct error *error = &bench->error;
    struct padded_shape shape = plan_shape(&bench->gpu, n, k, DTYPE_F16);
    if (shape.columns != n || shape_k(shape) != k)
        return error_set(error, STATUS_BAD_REQUEST, "%ux%u is not one unpadded shape", n, k);
    uint32_t tallest = 0;
    for (size_t i = 0; i < count; i++)
        tallest = MAX(tallest, heights[i]);
    bench->b_bytes = 2ULL * n * k;

    struct plan *plan = NULL;
    if (!planner_get(&bench->planner, shape, &plan, error) ||
        !tuner_open(&bench->tuner, &bench->gpu, &bench->kernels, shape, round_up(tallest, 8) + PADDING_ROWS,
                    error))
        return false;
    bench->tuner.rests = true;
    bench->tuner.workspace = bench->peer_workspace;
    size_t copies_bytes = (size_t)copies_for(bench, 1) * bench->b_bytes;
    bool fine = gpu_allocate(&bench->gpu, copies_bytes, 0, &bench->copies, error);
    for (size_t at = 0; at < copies_bytes && fine; at += bench->b_bytes)
        fine = gpu_check(cudaMemcpyAsync(gpu_pointer(bench->copies + at), gpu_pointer(bench->tuner.b),
                                         bench->b_bytes, cudaMemcpyDefault, bench->gpu.loader_stream),
                         "copying B", error);
    for (size_t i = 0; i < count && fine; i++, separator = ",\n")
        fine = measure_height(bench, plan, heights[i], separator);
    if (fine) {
        gpu_free(&bench->gpu, bench->copies, copies_bytes);
        tuner_close(&bench->tuner);
        planner_put(&bench->planner, plan);
    }
    return fine;
}

/* The positive numbers in a list like "1,2" or "8x16,4x4"; 0 if anything else is there. */
static size_t parse_numbers(char *text, uint32_t numbers[LIST_MAX]) {
    size_t count = 0;
    for (char *word = strsep(&text, ",x"); word != NULL; word = strsep(&text, ",x")) {
        char *end = NULL;
        unsigned long number = strtoul(word, &end, 10);
        if (count == LIST_MAX || *end != '\0' || number == 0 || number > MATRIX_K_MAX)
            return 0;
        numbers[count++] = (uint32_t)number;
    }
    return count;
}

static void print_note(const char *line) {
    (void)fprintf(stderr, "%s\n", line);
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"shapes", required_argument, NULL, 's'},
                                            {"heights", required_argument, NULL, 'h'},
                                            {"cold", no_argument, NULL, 'c'},
                                            {"verbose", no_argument, NULL, 'v'},
                                            {0}};
    static struct bench bench;
    struct backend_config config = {0};
    uint32_t sides[LIST_MAX];
    uint32_t heights[LIST_MAX];
    size_t side_count = 0;
    size_t height_count = 0;
    for (int option = 0; option != '?' && (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 's': side_count = parse_numbers(optarg, sides); break;
        case 'h': height_count = parse_numbers(optarg, heights); break;
        case 'c': bench.cold = true; break;
        case 'v': config.note = print_note; break;
        default: side_count = 0;
        }
    }
    if (side_count == 0 || side_count % 2 != 0 || height_count == 0) {
        print_note("usage: kernel_time --shapes NxK,... --heights M,... [--cold] [--verbose]");
        return 2;
    }

    struct backend_info info = {0};
    bench.planner = (struct planner){.gpu = &bench.gpu, .kernels = &bench.kernels};
    bool fine = gpu_open(&bench.gpu, &config, &info, &bench.error) &&
                kernels_load(&bench.kernels, &bench.gpu, &info, &bench.error) &&
                gpu_allocate(&bench.gpu, PEER_WORKSPACE_BYTES, 0, &bench.peer_workspace, &bench.error) &&
                (cublasLtCreate(&bench.cublas) == CUBLAS_STATUS_SUCCESS ||
                 error_set(&bench.error, STATUS_UNAVAILABLE, "cuBLASLt did not start"));
    for (size_t i = 0; i < side_count && fine; i += 2)
        fine = measure_shape(&bench, sides[i], sides[i + 1], heights, height_count);
    if (!fine) {
        print_note(bench.error.message);
        return 1;
    }
    puts("\n]");
    return 0;
}

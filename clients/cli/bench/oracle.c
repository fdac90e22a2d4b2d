#include "clients/cli/bench/oracle.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "proto/clock.h"
#include "proto/product.h"
#include "proto/random_matrix.h"

enum { FLOAT64_COLUMNS = 8, SOUGHT_ROWS = 8 };

/* Room for checking one row's result. */
struct scratch {
    char *c;
    float *a, *b;
    void *rounded;
};

static struct answers *answers_of(struct oracle *oracle, uint64_t version) {
    for (size_t i = 0; i < oracle->versions_seen && i < ORACLE_VERSIONS; i++)
        if (oracle->answers[i].version == version)
            return &oracle->answers[i];
    struct answers *oldest = &oracle->answers[oracle->versions_seen++ % ORACLE_VERSIONS];
    *oldest = (struct answers){.version = version};
    return oldest;
}

bool oracle_agrees(struct oracle *oracle, const mmd_result *result, const void *c, uint64_t row,
                   unsigned sample) {
    size_t pitch = result->columns * dtype_bytes((enum dtype)result->dtype);
    uint64_t fingerprint = XXH3_64bits((const char *)c + row * pitch, pitch);
    if (oracle->request.top_k != 0)
        fingerprint = XXH3_64bits_withSeed((const char *)c + (result->m + row) * pitch, pitch, fingerprint);
    fingerprint |= 1;
    uint64_t *wanted = &answers_of(oracle, result->version)->fingerprints[sample];
    if (*wanted == 0)
        *wanted = fingerprint;
    return *wanted == fingerprint;
}

static double dot_with_random_row(const struct oracle *oracle, struct scratch *scratch, uint64_t seed,
                                  uint64_t row) {
    enum dtype dtype = (enum dtype)oracle->matrix.dtype;
    uint32_t k = (uint32_t)oracle->matrix.k;
    random_matrix_row(seed, row, k, scratch->b);
    dtype_narrow(dtype, scratch->b, scratch->rounded, k);
    dtype_widen(dtype, scratch->rounded, scratch->b, k);
    double sum = 0;
    for (uint32_t i = 0; i < k; i++)
        sum += (double)scratch->a[i] * scratch->b[i];
    return sum;
}

static bool multiply_row(struct cli *cli, const struct oracle *oracle, const void *row, void *c,
                         mmd_result *result) {
    mmd_request request = oracle->request;
    request.m = 1;
    request.a = row;
    request.c = c;
    request.c_bytes = oracle->result_bytes;
    *result = (mmd_result){.size = sizeof *result};
    return cli_check(cli, mmd_gemm(cli->client, &request, result, cli_wait_us(cli)));
}

/* Right values do not show that a search looked everywhere. So rows of the matrix, from its first to its
 * last, are the queries: each one's best score is at least its product with itself. */
static bool check_none_is_missed(struct cli *cli, const struct oracle *oracle, struct scratch *scratch,
                                 uint64_t seed) {
    enum dtype dtype = (enum dtype)oracle->matrix.dtype;
    uint32_t k = (uint32_t)oracle->matrix.k;
    for (uint64_t i = 0; i < SOUGHT_ROWS; i++) {
        uint64_t column = i * (oracle->matrix.n - 1) / (SOUGHT_ROWS - 1);
        random_matrix_row(seed, column, k, scratch->a);
        dtype_narrow(dtype, scratch->a, scratch->rounded, k);
        dtype_widen(dtype, scratch->rounded, scratch->a, k);
        mmd_result result;
        if (!multiply_row(cli, oracle, scratch->rounded, scratch->c, &result))
            return false;
        float best = *(const float *)scratch->c;
        double own = dot_with_random_row(oracle, scratch, seed, column);
        if (!(best >= 0.99 * own))
            return cli_fail(cli, FAILURE_WRONG,
                            "WRONG RESULT: matrix \"%s\" gave %g as the best score, but column %" PRIu64
                            " of a random matrix of seed %" PRIu64 " gives %g in float64",
                            oracle->matrix.name, best, column, seed, own);
    }
    return true;
}

/* Checks values spread over the row, each sample row taking different ones. */
static bool check_in_float64(struct cli *cli, const struct oracle *oracle, struct scratch *scratch,
                             const mmd_result *result, uint64_t seed, unsigned sample) {
    enum dtype dtype = (enum dtype)result->dtype;
    double rounding = dtype == DTYPE_BF16 ? 0x1p-8 : dtype == DTYPE_F16 ? 0x1p-11 : 0x1p-23;
    /* Tight enough on an f32 matrix to catch a product that was narrowed to 16 bits. */
    double summing = (oracle->matrix.dtype == MMD_F32 ? 2e-5 : 1e-3) * sqrt((double)oracle->matrix.k);
    dtype_widen((enum dtype)oracle->request.dtype, oracle->rows + sample * oracle->row_bytes, scratch->a,
                oracle->matrix.k);
    for (uint64_t i = 0; i < FLOAT64_COLUMNS; i++) {
        uint64_t at =
            (i * ORACLE_ROWS + sample) * (result->columns - 1) / (FLOAT64_COLUMNS * ORACLE_ROWS - 1);
        uint64_t column = oracle->request.top_k ? ((const uint32_t *)scratch->c)[result->columns + at] : at;
        float got = 0;
        dtype_widen(dtype, scratch->c + at * dtype_bytes(dtype), &got, 1);
        double wanted = dot_with_random_row(oracle, scratch, seed, column);
        if (!(fabs(got - wanted) <= rounding * fabs(wanted) + summing))
            return cli_fail(cli, FAILURE_WRONG,
                            "WRONG RESULT: matrix \"%s\" gave %g in column %" PRIu64
                            ", where a random matrix of seed %" PRIu64 " gives %g in float64",
                            oracle->matrix.name, got, column, seed, wanted);
    }
    return true;
}

static bool multiply_samples(struct cli *cli, struct oracle *oracle, const struct settings *settings,
                             struct scratch *scratch) {
    uint64_t fresh_seed = clock_now_ns();
    for (unsigned sample = 0; sample < ORACLE_ROWS; sample++) {
        char *row = oracle->rows + sample * oracle->row_bytes;
        random_matrix_row(fresh_seed, sample, (uint32_t)oracle->matrix.k, scratch->a);
        /* Values of the matrix's type, so that the daemon rounds none. */
        dtype_narrow((enum dtype)oracle->matrix.dtype, scratch->a, scratch->rounded, oracle->matrix.k);
        dtype_widen((enum dtype)oracle->matrix.dtype, scratch->rounded, scratch->a, oracle->matrix.k);
        dtype_narrow((enum dtype)oracle->request.dtype, scratch->a, row, oracle->matrix.k);
        mmd_result result;
        if (!multiply_row(cli, oracle, row, scratch->c, &result) ||
            !oracle_agrees(oracle, &result, scratch->c, 0, sample))
            return false;
        if (settings->random_seed != NO_RANDOM_SEED &&
            !check_in_float64(cli, oracle, scratch, &result, (uint64_t)settings->random_seed, sample))
            return false;
    }
    return settings->random_seed == NO_RANDOM_SEED || oracle->request.top_k == 0 ||
           check_none_is_missed(cli, oracle, scratch, (uint64_t)settings->random_seed);
}

static size_t result_row_bytes(const mmd_request *request, const mmd_matrix *matrix) {
    const struct product_options options = {.top_k = request->top_k, .reduce = (enum reduce)request->reduce};
    size_t columns = product_columns(&options, (uint32_t)matrix->n);
    if (request->top_k != 0)
        return columns * (sizeof(float) + sizeof(int32_t));
    uint32_t dtype = request->out_dtype != MMD_DTYPE_DEFAULT ? request->out_dtype : request->dtype;
    return columns * dtype_bytes(product_is_dense(&options) ? (enum dtype)dtype : DTYPE_F32);
}

bool oracle_open(struct cli *cli, struct oracle *oracle, const struct settings *settings, const char *name) {
    *oracle = (struct oracle){.matrix.size = sizeof oracle->matrix};
    if (!cli_check(cli, mmd_describe(cli->client, name, &oracle->matrix)))
        return false;
    size_t k = oracle->matrix.k;
    oracle->request =
        (mmd_request){.size = sizeof oracle->request,
                      .matrix = oracle->matrix.name,
                      .k = k,
                      .dtype = settings->dtype != MMD_DTYPE_DEFAULT ? settings->dtype : oracle->matrix.dtype,
                      .out_dtype = settings->out_dtype,
                      .top_k = (uint32_t)settings->top_k,
                      .reduce = settings->reduce};
    oracle->row_bytes = k * dtype_bytes((enum dtype)oracle->request.dtype);
    oracle->result_bytes = result_row_bytes(&oracle->request, &oracle->matrix);
    oracle->rows = calloc(ORACLE_ROWS, oracle->row_bytes);
    struct scratch scratch = {.c = malloc(oracle->result_bytes),
                              .a = calloc(k, sizeof(float)),
                              .b = calloc(k, sizeof(float)),
                              .rounded = calloc(k, sizeof(float))};
    bool ok = oracle->rows && scratch.c && scratch.a && scratch.b && scratch.rounded
                  ? multiply_samples(cli, oracle, settings, &scratch)
                  : cli_fail(cli, FAILURE_SYSTEM, "no memory for the rows that results are checked against");
    free(scratch.c);
    free(scratch.a);
    free(scratch.b);
    free(scratch.rounded);
    return ok;
}

void oracle_close(struct oracle *oracle) {
    free(oracle->rows);
}

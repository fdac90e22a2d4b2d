/* matmulctl gemm: one product, from an .npy file to .npy files or to standard output. */
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "clients/cli/args.h"
#include "clients/cli/array.h"
#include "clients/cli/print.h"
#include "proto/product.h"

enum { PRINTED_VALUES_MAX = 1 << 24 };

struct gemm {
    const char *output, *indices_output;
    char default_indices_output[PATH_MAX];
    uint32_t transport;
    struct array a;
    mmd_request request;
    mmd_result result;
};

static bool parse_version(struct cli *cli, const char *text, mmd_request *request) {
    if (text == NULL)
        return true;
    if (strlen(text) != VERSION_DIGITS || strspn(text, "0123456789abcdefABCDEF") != VERSION_DIGITS)
        return cli_fail(cli, FAILURE_USAGE,
                        "--version takes the %d hex digits that matmulctl info shows, got \"%s\"",
                        VERSION_DIGITS, text);
    request->flags |= MMD_MATCH_VERSION;
    request->version = strtoull(text, NULL, 16);
    return true;
}

static bool settle_outputs(struct cli *cli, struct gemm *gemm) {
    if (gemm->indices_output != NULL && (gemm->request.top_k == 0 || gemm->output == NULL))
        return cli_fail(cli, FAILURE_USAGE, "--indices goes with --top-k and --output");
    if (gemm->request.top_k == 0 || gemm->output == NULL)
        return true;
    if (gemm->indices_output != NULL)
        return strcmp(gemm->indices_output, gemm->output) != 0 ||
               cli_fail(cli, FAILURE_USAGE, "--output and --indices must be different files");
    size_t stem = strlen(gemm->output);
    if (stem >= 4 && strcmp(gemm->output + stem - 4, ".npy") == 0)
        stem -= 4;
    (void)snprintf(gemm->default_indices_output, sizeof gemm->default_indices_output, "%.*s.indices.npy",
                   (int)stem, gemm->output);
    gemm->indices_output = gemm->default_indices_output;
    return true;
}

static bool parse_gemm(struct cli *cli, struct gemm *gemm, bool *is_bf16) {
    mmd_request *request = &gemm->request;
    int64_t top_k = 0;
    const char *version = NULL;
    const struct arg args[] = {
        {"matrix", "NAME", "the matrix; by default the daemon's default", 'm', .text = &request->matrix},
        {"output", "C.npy", "where the result goes; without it, it is printed", 'o', .text = &gemm->output},
        {"top-k", "K", "keep the K largest values of each row", .integer = &top_k, .min = 1,
         .max = TOP_K_MAX},
        {"indices", "I.npy", "where their indices go; by default C.indices.npy",
         .text = &gemm->indices_output},
        {"reduce", NULL, "give one value for each row", .choice = &request->reduce,
         .choices = REDUCE_CHOICES},
        {"out-dtype", NULL, "the matrix's type (the default), or f32", .choice = &request->out_dtype,
         .choices = DTYPE_CHOICES},
        {"version", "HEX", "refuse unless the matrix has this version", .text = &version},
        {"label", "TEXT", "refuse unless the matrix has this label", .text = &request->label},
        {"bf16", NULL, "the file's V2 or uint16 values are bfloat16", .on = is_bf16},
        {"transport", NULL, "how the rows travel; by default as payload", .choice = &gemm->transport,
         .choices = TRANSPORT_CHOICES},
    };
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    request->top_k = (uint32_t)top_k;
    return parse_version(cli, version, request) && settle_outputs(cli, gemm);
}

/* All dimensions but the last count as rows. */
static bool describe_rows(struct cli *cli, struct gemm *gemm, const mmd_matrix *matrix) {
    const struct stored_tensor *tensor = &gemm->a.tensor;
    mmd_request *request = &gemm->request;
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    if (tensor->rank == 0 || tensor->shape[tensor->rank - 1] != matrix->k) {
        cli->failure.status = MMD_SHAPE_MISMATCH;
        return cli_fail(cli, FAILURE_CALL,
                        "%s: matrix \"%s\" takes rows of K=%" PRIu64 " values, got the shape %s",
                        gemm->a.path, matrix->name, matrix->k, stored_tensor_shape_text(tensor, shape));
    }
    enum dtype dtype = DTYPE_NONE;
    if (!array_values(cli, &gemm->a, (enum dtype)matrix->dtype, &request->a, &dtype))
        return false;
    request->dtype = dtype;
    request->k = matrix->k;
    request->m = tensor->data_bytes / element_bytes(tensor->element) / matrix->k;
    return true;
}

/* Enough for any result's type. Pages that the result does not reach cost nothing. */
static bool reserve_result(struct cli *cli, mmd_request *request, const mmd_matrix *matrix) {
    const struct product_options options = {.top_k = request->top_k, .reduce = (enum reduce)request->reduce};
    size_t row_bytes =
        product_columns(&options, (uint32_t)matrix->n) * sizeof(float) * (request->top_k ? 2 : 1);
    void *room = MAP_FAILED;
    if (!__builtin_mul_overflow(request->m + 1, row_bytes, &request->c_bytes))
        room = mmap(NULL, request->c_bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return cli_fail(cli, FAILURE_SYSTEM, "no memory for the results of %" PRIu64 " rows; send fewer",
                        request->m);
    request->c = room;
    return true;
}

static const int32_t *result_indices(const struct gemm *gemm) {
    return (const int32_t *)gemm->request.c + gemm->result.m * gemm->result.columns;
}

static float result_value(const struct gemm *gemm, size_t index) {
    enum dtype dtype = (enum dtype)gemm->result.dtype;
    float value = 0;
    dtype_widen(dtype, (const char *)gemm->request.c + index * dtype_bytes(dtype), &value, 1);
    return value;
}

static bool save_result(struct cli *cli, const struct gemm *gemm) {
    struct stored_tensor tensor = {.element = element_of_dtype((enum dtype)gemm->result.dtype),
                                   .rank = gemm->a.tensor.rank};
    memcpy(tensor.shape, gemm->a.tensor.shape, sizeof tensor.shape);
    tensor.shape[tensor.rank - 1] = gemm->result.columns;
    if (!array_save(cli, gemm->output, tensor, gemm->request.c))
        return false;
    tensor.element = ELEMENT_I32;
    return gemm->request.top_k == 0 || array_save(cli, gemm->indices_output, tensor, result_indices(gemm));
}

static void print_rows(const struct gemm *gemm) {
    for (size_t i = 0; i < gemm->result.m * gemm->result.columns; i++) {
        if (gemm->request.top_k != 0)
            printf("%" PRId32 ":", result_indices(gemm)[i]);
        printf("%.9g%c", result_value(gemm, i), (i + 1) % gemm->result.columns == 0 ? '\n' : ' ');
    }
}

static json_t *value_to_json(const struct gemm *gemm, size_t index) {
    float value = result_value(gemm, index);
    if (isinf(value))
        return json_string(value > 0 ? "Infinity" : "-Infinity");
    return isnan(value) ? json_string("NaN") : json_real(value);
}

static json_t *index_to_json(const struct gemm *gemm, size_t index) {
    return json_integer(result_indices(gemm)[index]);
}

static json_t *rows_to_json(const struct gemm *gemm, json_t *(*item)(const struct gemm *, size_t)) {
    json_t *rows = json_array();
    for (size_t row = 0; row < gemm->result.m; row++) {
        json_t *items = json_array();
        for (size_t column = 0; column < gemm->result.columns; column++)
            json_array_append_new(items, item(gemm, row * gemm->result.columns + column));
        json_array_append_new(rows, items);
    }
    return rows;
}

static bool report_result(struct cli *cli, const struct gemm *gemm) {
    const mmd_result *result = &gemm->result;
    bool printed = gemm->output == NULL;
    if (!printed && !save_result(cli, gemm))
        return false;
    if (!cli->json) {
        if (printed)
            print_rows(gemm);
        return true;
    }
    if (printed && result->m * result->columns > PRINTED_VALUES_MAX)
        return cli_fail(cli, FAILURE_USAGE,
                        "--json prints at most %d values, and the result has %" PRIu64 "; pass --output",
                        PRINTED_VALUES_MAX, result->m * result->columns);
    return print_reply(cli,
                       json_pack("{sb s[II] ss so ss* so* so*}", "ok", true, "shape", (json_int_t)result->m,
                                 (json_int_t)result->columns, "dtype", dtype_name((enum dtype)result->dtype),
                                 "version", json_sprintf("%016" PRIx64, result->version), "label",
                                 result->label[0] ? result->label : NULL, "c",
                                 printed ? rows_to_json(gemm, value_to_json) : NULL, "indices",
                                 printed && gemm->request.top_k ? rows_to_json(gemm, index_to_json) : NULL));
}

bool command_gemm(struct cli *cli) {
    struct gemm gemm = {.transport = MMD_TRANSPORT_PAYLOAD,
                        .request.size = sizeof gemm.request,
                        .result.size = sizeof gemm.result};
    mmd_matrix matrix = {.size = sizeof matrix};
    bool is_bf16 = false;
    bool ok = parse_gemm(cli, &gemm, &is_bf16) && array_open(cli, &gemm.a, cli->argv[0], is_bf16) &&
              cli_connect(cli, (mmd_options){.transport = gemm.transport}) &&
              cli_check(cli, mmd_describe(cli->client, gemm.request.matrix, &matrix)) &&
              describe_rows(cli, &gemm, &matrix) && reserve_result(cli, &gemm.request, &matrix) &&
              cli_check(cli, mmd_gemm(cli->client, &gemm.request, &gemm.result, cli_wait_us(cli))) &&
              report_result(cli, &gemm);
    if (gemm.request.c != NULL)
        munmap(gemm.request.c, gemm.request.c_bytes);
    array_close(&gemm.a);
    return ok;
}

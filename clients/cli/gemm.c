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

enum { PRINTED_VALUES_MAX = 1 << 24, OUT_F64 = DTYPE_F32 + 1 };

static const char *const OUT_CHOICES[] = {"default", "f16", "bf16", "f32", "f64", NULL};

struct gemm {
    const char *output, *indices_output;
    char default_indices_output[PATH_MAX];
    uint32_t transport, out_choice;
    struct array a;
    mmd_request request;
    mmd_result result;
    struct stored_tensor c; /* the result as the user gets it */
    void *converted;        /* its values, unless they are the daemon's as they came */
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
        {"out-dtype", NULL, "the result's type; by default that of the rows", .choice = &gemm->out_choice,
         .choices = OUT_CHOICES},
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

static bool choose_scaling(struct cli *cli, struct gemm *gemm, const mmd_matrix *matrix) {
    if (gemm->a.tensor.element != ELEMENT_F64)
        return true;
    json_t *entry = cli_matrix_entry(cli, matrix->name);
    if (entry == NULL)
        return false;
    if (json_is_true(json_object_get(entry, "normalize")))
        gemm->a.scaling = SCALING_HARMLESS;
    else if (json_object_get(entry, "epilogue") != NULL || gemm->request.reduce == MMD_REDUCE_LOGSUMEXP)
        gemm->a.scaling = SCALING_IMPOSSIBLE;
    else
        gemm->a.scaling = SCALING_UNDONE;
    json_decref(entry);
    return true;
}

static bool is_scaled(const struct gemm *gemm) {
    for (size_t row = 0; gemm->a.exponents != NULL && row < gemm->request.m; row++) {
        if (gemm->a.exponents[row] != 0)
            return true;
    }
    return false;
}

/* The daemon gives f32 wherever it cannot give the result's type itself. */
static void choose_types(struct gemm *gemm, const mmd_matrix *matrix) {
    mmd_request *request = &gemm->request;
    enum element rows = gemm->a.tensor.element;
    bool is_dense = request->top_k == 0 && request->reduce == MMD_REDUCE_NONE;
    if (gemm->out_choice != MMD_DTYPE_DEFAULT)
        gemm->c.element =
            gemm->out_choice == OUT_F64 ? ELEMENT_F64 : element_of_dtype((enum dtype)gemm->out_choice);
    else
        gemm->c.element = rows == ELEMENT_F64 || (is_dense && rows < ELEMENT_F64) ? rows : ELEMENT_F32;
    enum dtype dtype = element_dtype(gemm->c.element);
    bool as_it_comes = is_dense && dtype_goes_with(dtype, (enum dtype)matrix->dtype) && !is_scaled(gemm);
    request->out_dtype = as_it_comes ? dtype : DTYPE_F32;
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
    if (!choose_scaling(cli, gemm, matrix) ||
        !array_values(cli, &gemm->a, (enum dtype)matrix->dtype, &request->a, &dtype))
        return false;
    request->dtype = dtype;
    request->k = matrix->k;
    request->m = tensor->data_bytes / element_bytes(tensor->element) / matrix->k;
    choose_types(gemm, matrix);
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

/* A reload between the question and the product may have added an epilogue, or taken `normalize` away. */
static bool check_scaling_held(struct cli *cli, struct gemm *gemm, const mmd_matrix *matrix) {
    enum scaling before = gemm->a.scaling;
    if (!choose_scaling(cli, gemm, matrix))
        return false;
    if (gemm->a.scaling == before)
        return true;
    cli->failure.status = MMD_VERSION_MISMATCH;
    return cli_fail(cli, FAILURE_CALL, "matrix \"%s\" changed during the product; try again", matrix->name);
}

static bool convert_result(struct cli *cli, struct gemm *gemm) {
    enum dtype dtype = element_dtype(gemm->c.element);
    if (dtype == (enum dtype)gemm->result.dtype && !is_scaled(gemm))
        return true;
    size_t count = gemm->result.m * gemm->result.columns;
    size_t bytes = element_bytes(gemm->c.element);
    gemm->converted = calloc(count + 1, bytes);
    if (gemm->converted == NULL)
        return cli_fail(cli, FAILURE_SYSTEM, "no memory for the result; send fewer rows");
    for (size_t i = 0; i < count; i++) {
        int exponent = gemm->a.exponents != NULL ? gemm->a.exponents[i / gemm->result.columns] : 0;
        double value = ldexp((double)((const float *)gemm->request.c)[i], exponent);
        if (gemm->c.element == ELEMENT_F64)
            ((double *)gemm->converted)[i] = value;
        else
            dtype_narrow(dtype, &(float){(float)value}, (char *)gemm->converted + i * bytes, 1);
    }
    return true;
}

static const char *result_values(const struct gemm *gemm) {
    return gemm->converted != NULL ? gemm->converted : gemm->request.c;
}

static double result_value(const struct gemm *gemm, size_t index) {
    return stored_tensor_value(&gemm->c, result_values(gemm) + index * element_bytes(gemm->c.element));
}

static bool save_result(struct cli *cli, const struct gemm *gemm) {
    struct stored_tensor tensor = {.element = gemm->c.element, .rank = gemm->a.tensor.rank};
    memcpy(tensor.shape, gemm->a.tensor.shape, sizeof tensor.shape);
    tensor.shape[tensor.rank - 1] = gemm->result.columns;
    if (!array_save(cli, gemm->output, tensor, result_values(gemm)))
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
    double value = result_value(gemm, index);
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
                                 (json_int_t)result->columns, "dtype", element_name(gemm->c.element),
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
              check_scaling_held(cli, &gemm, &matrix) && convert_result(cli, &gemm) &&
              report_result(cli, &gemm);
    if (gemm.request.c != NULL)
        munmap(gemm.request.c, gemm.request.c_bytes);
    free(gemm.converted);
    array_close(&gemm.a);
    return ok;
}

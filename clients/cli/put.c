/* matmulctl put, which replaces a writable matrix with the contents of an .npy file, and revert. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "clients/cli/args.h"
#include "clients/cli/array.h"
#include "clients/cli/print.h"
#include "proto/vector_value.h"

enum { LAYOUT_NK, LAYOUT_KN, LAYOUT_NOT_GIVEN };
static const char *const LAYOUT_CHOICES[] = {"nk", "kn", NULL};

/* A daemon at its limit of connections still takes an administrator's put, but no question. f32 always works.
 */
static bool connect_and_ask_dtype(struct cli *cli, const char *name, enum dtype *dtype) {
    const mmd_options options = {.transport = MMD_TRANSPORT_PAYLOAD};
    mmd_matrix matrix = {.size = sizeof matrix};
    if (!cli_connect(cli, options))
        return false;
    mmd_status status = mmd_describe(cli->client, name, &matrix);
    *dtype = status == MMD_OK ? (enum dtype)matrix.dtype : DTYPE_F32;
    return status == MMD_OVERLOADED ? cli_connect(cli, options) : cli_check(cli, status);
}

static bool narrow_vector(struct cli *cli, const struct array *array, uint64_t n, float *values) {
    const struct stored_tensor *tensor = &array->tensor;
    size_t bytes = element_bytes(tensor->element);
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    if (tensor->data_bytes != n * bytes ||
        (tensor->rank > 1 && tensor->shape[0] != n && tensor->shape[1] != n))
        return cli_fail(cli, FAILURE_FILE, "%s: a vector must have N=%" PRIu64 " values, got the shape %s",
                        array->path, n, stored_tensor_shape_text(tensor, shape));
    for (size_t i = 0; i < n; i++) {
        double value = stored_tensor_value(tensor, array->file + tensor->data_offset + i * bytes);
        const char *fault = vector_value_fault(value, tensor->element);
        if (fault != NULL)
            return cli_fail(cli, FAILURE_FILE, "%s: the value at %zu is %.12g, which %s", array->path, i,
                            value, fault);
        values[i] = (float)value;
    }
    return true;
}

/* `given` is NAME=FILE. The caller frees the vector's name and values, even after a failure. */
static bool read_vector(struct cli *cli, const char *given, uint64_t n, mmd_vector *vector) {
    const char *path = strchr(given, '=');
    if (path == NULL)
        return cli_fail(cli, FAILURE_USAGE, "--vector takes NAME=FILE.npy, got \"%s\"", given);
    float *values = calloc(n + 1, sizeof *values);
    *vector = (mmd_vector){strndup(given, (size_t)(path - given)), values};
    if (vector->name == NULL || values == NULL)
        return cli_fail(cli, FAILURE_SYSTEM, "out of memory");
    struct array array = {0};
    bool ok = array_open(cli, &array, path + 1, false) && narrow_vector(cli, &array, n, values);
    array_close(&array);
    return ok;
}

static bool put_with_vectors(struct cli *cli, mmd_weights weights, const struct text_list *given,
                             uint64_t *version) {
    mmd_vector vectors[ARG_LIST_MAX] = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < given->count; i++)
        ok = read_vector(cli, given->values[i], weights.n, &vectors[i]);
    weights.vectors = vectors;
    weights.vector_count = given->count;
    ok = ok && cli_check(cli, mmd_put(cli->client, &weights, version));
    for (size_t i = 0; i < given->count; i++) {
        free((void *)vectors[i].name);
        free((void *)vectors[i].values);
    }
    return ok;
}

static bool put_array(struct cli *cli, struct array *array, uint32_t layout, const struct text_list *vectors,
                      mmd_weights weights) {
    const struct stored_tensor *tensor = &array->tensor;
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    if (tensor->rank != 2)
        return cli_fail(cli, FAILURE_FILE, "%s: a matrix has two dimensions, got the shape %s", array->path,
                        stored_tensor_shape_text(tensor, shape));
    if (layout == LAYOUT_KN)
        array_transpose(array);
    weights.layout = layout == LAYOUT_NOT_GIVEN ? MMD_LAYOUT_DEFAULT : MMD_LAYOUT_NK;

    enum dtype dtype = DTYPE_NONE;
    if (!connect_and_ask_dtype(cli, weights.matrix, &dtype) ||
        !array_values(cli, array, dtype, &weights.b, &dtype))
        return false;
    weights.dtype = dtype;
    weights.n = tensor->shape[0];
    weights.k = tensor->shape[1];
    uint64_t version = 0;
    return put_with_vectors(cli, weights, vectors, &version) &&
           print_reply(cli, json_pack("{sb ss s[II] so ss*}", "ok", true, "matrix", weights.matrix, "shape",
                                      (json_int_t)weights.n, (json_int_t)weights.k, "version",
                                      json_sprintf("%016" PRIx64, version), "label", weights.label));
}

bool command_put(struct cli *cli) {
    mmd_weights weights = {.size = sizeof weights};
    uint32_t layout = LAYOUT_NOT_GIVEN;
    bool is_bf16 = false;
    bool not_durable = false;
    struct text_list vectors = {0};
    const struct arg args[] = {
        {"matrix", "NAME", "the matrix to replace; required", 'm', .text = &weights.matrix},
        {"label", "TEXT", "your own name for this content, which replies carry", .text = &weights.label},
        {"layout", NULL, "whether the file is [N,K] (the default) or [K,N]", .choice = &layout,
         .choices = LAYOUT_CHOICES},
        {"bf16", NULL, "the file's V2 or uint16 values are bfloat16", .on = &is_bf16},
        {"vector", "NAME=FILE", "an .npy file for each vector that the matrix has", .texts = &vectors},
        {"not-durable", NULL, "do not save it on disk, so that a restart loses it", .on = &not_durable},
    };
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    if (weights.matrix == NULL)
        return cli_fail(cli, FAILURE_USAGE, "put needs --matrix NAME; matmulctl info lists the names");
    weights.flags = not_durable ? MMD_NOT_DURABLE : 0;
    struct array array = {0};
    bool ok =
        array_open(cli, &array, cli->argv[0], is_bf16) && put_array(cli, &array, layout, &vectors, weights);
    array_close(&array);
    return ok;
}

bool command_revert(struct cli *cli) {
    const char *matrix = NULL;
    const struct arg args[] = {{"matrix", "NAME", "the matrix to revert; required", 'm', .text = &matrix}};
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    if (matrix == NULL)
        return cli_fail(cli, FAILURE_USAGE, "revert needs --matrix NAME; matmulctl info lists the names");
    uint64_t version = 0;
    return cli_connect(cli, (mmd_options){.transport = MMD_TRANSPORT_PAYLOAD}) &&
           cli_check(cli, mmd_revert(cli->client, matrix, &version)) &&
           print_reply(cli, json_pack("{sb ss so}", "ok", true, "matrix", matrix, "version",
                                      json_sprintf("%016" PRIx64, version)));
}

/* matmulctl put: replaces a writable matrix with the contents of an .npy file. */
#include <inttypes.h>

#include "clients/cli/args.h"
#include "clients/cli/array.h"
#include "clients/cli/print.h"

enum { LAYOUT_NK, LAYOUT_KN };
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

static bool put_array(struct cli *cli, struct array *array, uint32_t layout, mmd_weights weights) {
    const struct stored_tensor *tensor = &array->tensor;
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    if (tensor->rank != 2)
        return cli_fail(cli, FAILURE_FILE, "%s: a matrix has two dimensions, got the shape %s", array->path,
                        stored_tensor_shape_text(tensor, shape));
    if (layout == LAYOUT_KN)
        array_transpose(array);

    enum dtype dtype = DTYPE_NONE;
    if (!connect_and_ask_dtype(cli, weights.matrix, &dtype) ||
        !array_values(cli, array, dtype, &weights.b, &dtype))
        return false;
    weights.dtype = dtype;
    weights.n = tensor->shape[0];
    weights.k = tensor->shape[1];
    uint64_t version = 0;
    return cli_check(cli, mmd_put(cli->client, &weights, &version)) &&
           print_reply(cli, json_pack("{sb ss s[II] so ss*}", "ok", true, "matrix", weights.matrix, "shape",
                                      (json_int_t)weights.n, (json_int_t)weights.k, "version",
                                      json_sprintf("%016" PRIx64, version), "label", weights.label));
}

bool command_put(struct cli *cli) {
    mmd_weights weights = {.size = sizeof weights};
    uint32_t layout = LAYOUT_NK;
    bool is_bf16 = false;
    const struct arg args[] = {
        {"matrix", "NAME", "the matrix to replace; required", 'm', .text = &weights.matrix},
        {"label", "TEXT", "your own name for this content, which replies carry", .text = &weights.label},
        {"layout", NULL, "whether the file is [N,K] (the default) or [K,N]", .choice = &layout,
         .choices = LAYOUT_CHOICES},
        {"bf16", NULL, "the file's V2 or uint16 values are bfloat16", .on = &is_bf16},
    };
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    if (weights.matrix == NULL)
        return cli_fail(cli, FAILURE_USAGE, "put needs --matrix NAME; matmulctl info lists the names");
    struct array array = {0};
    bool ok = array_open(cli, &array, cli->argv[0], is_bf16) && put_array(cli, &array, layout, weights);
    array_close(&array);
    return ok;
}

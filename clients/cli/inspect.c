/* matmulctl inspect: a weight file's tensors, the memory that each needs, what 16 bits would lose, and a
 * config entry. It needs no daemon. */
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "clients/cli/args.h"
#include "clients/cli/array.h"
#include "clients/cli/print.h"
#include "proto/file_kind.h"
#include "proto/npy.h"
#include "proto/product.h"
#include "proto/safetensors.h"

enum { LAYOUT_NK, LAYOUT_KN, LAYOUT_NOT_GIVEN };
static const char *const LAYOUT_CHOICES[] = {"nk", "kn", NULL};
static const enum dtype NARROW[] = {DTYPE_F16, DTYPE_BF16};

struct inspection {
    struct cli *cli;
    const char *wanted; /* the one tensor to look at, or NULL */
    uint32_t layout;
    bool has_kn_layer;
    json_t *tensors; /* a record for each */
};

/* What rounding to one type does to a matrix. */
struct narrowing {
    double worst;        /* the largest length of a row's errors over that row's length */
    const char *refusal; /* why the daemon would not load it, or NULL */
    uint64_t refused_row;
};

/* One row of a matrix in three forms, each of K values. */
struct row {
    char *stored;
    float *wide, *held;
};

static void narrow_row(const struct stored_tensor *tensor, const struct row *row, uint64_t index, size_t k,
                       enum dtype dtype, struct narrowing *narrowing) {
    uint16_t *rounded = (uint16_t *)(row->held + k);
    dtype_narrow(dtype, row->wide, rounded, k);
    dtype_widen(dtype, rounded, row->held, k);
    double squares = 0;
    double errors = 0;
    for (size_t i = 0; i < k; i++) {
        double error = (double)row->wide[i] - row->held[i];
        squares += (double)row->wide[i] * row->wide[i];
        errors += error * error;
    }
    struct rounding_loss loss;
    narrowing->refused_row = index;
    if (!isfinite(errors))
        narrowing->refusal = isfinite(squares) ? "too large" : "not finite";
    else if (stored_tensor_row_is_ruined(tensor, row->stored, dtype, rounded, k, &loss))
        narrowing->refusal = "too small";
    else if (squares > 0)
        narrowing->worst = fmax(narrowing->worst, sqrt(errors / squares));
}

static bool add_losses(json_t *record, const struct stored_tensor *tensor, const char *values,
                       bool transposed) {
    size_t n = tensor->shape[transposed];
    size_t k = tensor->shape[!transposed];
    size_t bytes = element_bytes(tensor->element);
    bool by_columns = transposed != tensor->fortran_order;
    struct row row = {malloc(k * bytes), malloc(k * sizeof(float)), malloc(2 * k * sizeof(float))};
    struct narrowing narrowings[COUNT_OF(NARROW)] = {0};
    bool ok = row.stored != NULL && row.wide != NULL && row.held != NULL;
    for (size_t index = 0; ok && index < n; index++) {
        if (!by_columns)
            memcpy(row.stored, values + index * k * bytes, k * bytes);
        for (size_t i = 0; by_columns && i < k; i++)
            memcpy(row.stored + i * bytes, values + (i * n + index) * bytes, bytes);
        stored_tensor_widen(tensor, row.stored, row.wide, k);
        for (size_t i = 0; i < COUNT_OF(NARROW); i++) {
            if (narrowings[i].refusal == NULL)
                narrow_row(tensor, &row, index, k, NARROW[i], &narrowings[i]);
        }
    }
    for (size_t i = 0; ok && i < COUNT_OF(NARROW); i++) {
        const struct narrowing *narrowing = &narrowings[i];
        json_t *loss = narrowing->refusal != NULL ? json_pack("{ss sI}", "refused", narrowing->refusal, "row",
                                                              (json_int_t)narrowing->refused_row)
                                                  : json_pack("{sf}", "error", narrowing->worst);
        ok = json_object_set_new(record, dtype_name(NARROW[i]), loss) == 0;
    }
    free(row.stored);
    free(row.wide);
    free(row.held);
    return ok;
}

static bool is_matrix(const struct stored_tensor *tensor, bool transposed) {
    return tensor->rank >= 2 && tensor->element <= ELEMENT_F64 && tensor->data_bytes > 0 &&
           tensor->data_bytes == tensor->shape[0] * tensor->shape[1] * element_bytes(tensor->element) &&
           tensor->shape[transposed] <= MATRIX_N_MAX && tensor->shape[!transposed] <= MATRIX_K_MAX;
}

/* A layer's bias, which has N values. */
struct bias {
    char name[512];
    uint64_t length; /* 0 if there is none */
    bool suggests_kn;
};

static bool add_tensor(struct inspection *inspection, const char *name, const struct stored_tensor *tensor,
                       const char *file, const struct bias *bias) {
    bool transposed =
        inspection->layout == LAYOUT_NOT_GIVEN ? bias->suggests_kn : inspection->layout == LAYOUT_KN;
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->rank; i++)
        (void)json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));
    json_t *record =
        json_pack("{ss? so ss}", "name", name, "shape", shape, "dtype", element_name(tensor->element));
    bool ok = json_array_append_new(inspection->tensors, record) == 0;
    if (ok && is_matrix(tensor, transposed)) {
        json_int_t bytes = (json_int_t)tensor->data_bytes / (tensor->element == ELEMENT_F64 ? 2 : 1);
        json_t *more = json_pack("{sI ss ss*}", "bytes", bytes, "layout", transposed ? "kn" : "nk", "bias",
                                 bias->length == tensor->shape[transposed] ? bias->name : NULL);
        ok = json_object_update_new(record, more) == 0 &&
             add_losses(record, tensor, file + tensor->data_offset, transposed);
    }
    return ok || cli_fail(inspection->cli, FAILURE_SYSTEM, "out of memory");
}

static size_t stem_bytes(const char *name) {
    size_t bytes = strlen(name);
    size_t suffix_bytes = strlen(".weight");
    return bytes > suffix_bytes && strcmp(name + bytes - suffix_bytes, ".weight") == 0 ? bytes - suffix_bytes
                                                                                       : bytes;
}

static struct bias find_bias(const struct safetensors *header, const char *name) {
    struct bias bias = {0};
    struct stored_tensor weights;
    struct stored_tensor vector;
    struct error error;
    (void)snprintf(bias.name, sizeof bias.name, "%.*s.bias", (int)stem_bytes(name), name);
    if (json_object_get(header->tensors, bias.name) != NULL &&
        safetensors_find(header, name, 2, &weights, &error) &&
        safetensors_find(header, bias.name, 1, &vector, &error) && weights.rank >= 2 && vector.rank == 1) {
        bias.length = vector.shape[0];
        bias.suggests_kn = bias.length != weights.shape[0] && bias.length == weights.shape[1];
    }
    return bias;
}

/* A square layer's bias fits either layout, so it is taken to be like the file's other layers. */
static bool has_kn_layer(const struct safetensors *header) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(header->tensors, name, value) {
        if (find_bias(header, name).suggests_kn)
            return true;
    }
    return false;
}

static bool add_safetensor(struct inspection *inspection, const struct safetensors *header, const char *name,
                           const char *file) {
    struct stored_tensor tensor;
    struct error error;
    if (!safetensors_find(header, name, 2, &tensor, &error))
        return json_array_append_new(inspection->tensors, json_pack("{ss so}", "name", name, "unusable",
                                                                    print_json_string(error.message))) == 0 ||
               cli_fail(inspection->cli, FAILURE_SYSTEM, "out of memory");
    struct bias bias = find_bias(header, name);
    bias.suggests_kn |= inspection->has_kn_layer && bias.length > 0 && tensor.shape[0] == tensor.shape[1];
    return add_tensor(inspection, name, &tensor, file, &bias);
}

static bool inspect_safetensors(struct inspection *inspection, const struct array *file) {
    struct safetensors header = {0};
    struct stored_tensor tensor;
    struct error error;
    bool ok =
        (safetensors_parse(file->file, file->file_bytes, file->file_bytes, &header, &error) &&
         (inspection->wanted == NULL || safetensors_find(&header, inspection->wanted, 2, &tensor, &error))) ||
        cli_fail(inspection->cli, FAILURE_FILE, "%s: %s", file->path, error.message);
    inspection->has_kn_layer = has_kn_layer(&header);
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(header.tensors, name, value) {
        if (ok && (inspection->wanted == NULL || strcmp(name, inspection->wanted) == 0))
            ok = add_safetensor(inspection, &header, name, file->file);
    }
    safetensors_free(&header);
    return ok;
}

static bool inspect_shard(struct inspection *inspection, const char *index_path, const char *shard) {
    const char *slash = strrchr(index_path, '/');
    char path[2 * PATH_MAX];
    (void)snprintf(path, sizeof path, "%.*s/%s", slash != NULL ? (int)(slash - index_path) : 1,
                   slash != NULL ? index_path : ".", shard);
    struct array file = {0};
    bool ok = array_map(inspection->cli, &file, path) && inspect_safetensors(inspection, &file);
    array_close(&file);
    return ok;
}

static bool inspect_index(struct inspection *inspection, const struct array *file, const char *text) {
    struct error error;
    json_error_t problem = {0};
    size_t mark_bytes = strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    if (!safetensors_check_json(text, file->file_bytes, &error))
        return cli_fail(inspection->cli, FAILURE_FILE, "%s: %s", file->path, error.message);
    json_t *index = json_loadb(text + mark_bytes, file->file_bytes - mark_bytes, 0, &problem);
    if (index == NULL)
        return cli_fail(inspection->cli, FAILURE_FILE, "%s: it is not JSON in UTF-8: line %d: %s", file->path,
                        problem.line, problem.text);
    json_t *seen = json_object();
    json_t *map = json_object_get(index, "weight_map");
    void *at = json_object_iter(map);
    bool ok = true;
    do {
        const char *shard = NULL;
        ok = safetensors_find_shard(
                 index, inspection->wanted != NULL ? inspection->wanted : json_object_iter_key(at), &shard,
                 &error) ||
             cli_fail(inspection->cli, FAILURE_FILE, "%s: %s", file->path, error.message);
        if (ok && json_object_get(seen, shard) == NULL) {
            (void)json_object_set_new(seen, shard, json_true());
            ok = inspect_shard(inspection, file->path, shard);
        }
    } while (ok && (at = json_object_iter_next(map, at)) != NULL);
    json_decref(seen);
    json_decref(index);
    return ok;
}

static bool inspect_file(struct inspection *inspection, const struct array *file, bool is_bf16) {
    const char *bytes = file->file != NULL ? file->file : "";
    if (!npy_has_magic(bytes, file->file_bytes)) {
        if (safetensors_has_magic(bytes, file->file_bytes))
            return inspect_safetensors(inspection, file);
        if (file_kind_is_json(bytes, file->file_bytes))
            return inspect_index(inspection, file, bytes);
        return cli_fail(inspection->cli, FAILURE_FILE, "%s is not .npy or safetensors: it is %s", file->path,
                        file_kind_explain(bytes, file->file_bytes));
    }
    struct stored_tensor tensor;
    return array_describe(inspection->cli, file, is_bf16, &tensor) &&
           add_tensor(inspection, NULL, &tensor, bytes, &(struct bias){0});
}

static const char *text_of(const json_t *record, const char *key) {
    return json_string_value(json_object_get(record, key));
}

static json_int_t bytes_of(const json_t *record) {
    return json_integer_value(json_object_get(record, "bytes"));
}

/* For the largest matrix; NULL if there is none. Links are not followed, as shards lie beside the link. */
static json_t *make_config(const json_t *tensors, const char *path, bool is_bf16) {
    const json_t *largest = NULL;
    for (size_t i = 0; i < json_array_size(tensors); i++) {
        if (bytes_of(json_array_get(tensors, i)) > bytes_of(largest))
            largest = json_array_get(tensors, i);
    }
    char folder[PATH_MAX] = "";
    if (largest == NULL || (path[0] != '/' && getcwd(folder, sizeof folder) == NULL))
        return NULL;
    const char *tensor = text_of(largest, "name");
    json_t *entry = json_pack("{so ss* ss ss*}", "file",
                              json_sprintf("%s%s%s", folder, folder[0] != '\0' ? "/" : "", path), "tensor",
                              tensor, "layout", text_of(largest, "layout"), "dtype", is_bf16 ? "bf16" : NULL);
    if (text_of(largest, "bias") != NULL)
        (void)json_object_update_new(entry, json_pack("{s{s{ss}} ss}", "vectors", "bias", "tensor",
                                                      text_of(largest, "bias"), "epilogue", "x + bias"));
    static const char PLAIN[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
    char name[MATRIX_NAME_MAX + 1] = "weights";
    if (tensor != NULL && tensor[0] != '\0' && tensor[strspn(tensor, PLAIN)] == '\0')
        (void)snprintf(name, sizeof name, "%.*s", (int)stem_bytes(tensor), tensor);
    return json_pack("{s{so}}", "matrices", name, entry);
}

static void print_loss(const json_t *loss) {
    char text[64] = "";
    if (text_of(loss, "refused") != NULL)
        (void)snprintf(text, sizeof text, "row %lld %s", json_integer_value(json_object_get(loss, "row")),
                       text_of(loss, "refused"));
    else if (loss != NULL)
        (void)snprintf(text, sizeof text, "%.2g%%", 100 * json_real_value(json_object_get(loss, "error")));
    printf("  %-19s", text);
}

static void print_row(const json_t *record) {
    char *shape = json_dumps(json_object_get(record, "shape"), JSON_COMPACT);
    char size[32] = "";
    if (bytes_of(record) > 0)
        (void)snprintf(size, sizeof size, "%.2f", (double)bytes_of(record) / (1 << 20));
    printf("%-16s %-5s %9s", shape != NULL ? shape : "", shape != NULL ? text_of(record, "dtype") : "", size);
    free(shape);
    for (size_t i = 0; i < COUNT_OF(NARROW); i++)
        print_loss(json_object_get(record, dtype_name(NARROW[i])));
    const char *note =
        text_of(record, "unusable") != NULL ? text_of(record, "unusable") : text_of(record, "name");
    print_text(stdout, note != NULL ? note : "", false);
    putchar('\n');
}

static int compare_names(const void *left, const void *right) {
    return strverscmp(text_of(*(const json_t *const *)left, "name"),
                      text_of(*(const json_t *const *)right, "name"));
}

static void print_sorted(const json_t *tensors) {
    size_t count = json_array_size(tensors);
    const json_t **sorted = (const json_t **)calloc(count + 1, sizeof(json_t *));
    for (size_t i = 0; sorted != NULL && i < count; i++)
        sorted[i] = json_array_get(tensors, i);
    if (sorted != NULL)
        qsort((void *)sorted, count, sizeof(json_t *), compare_names);
    for (size_t i = 0; i < count; i++)
        print_row(sorted != NULL ? sorted[i] : json_array_get(tensors, i));
    free((void *)sorted);
}

static void print_table(const json_t *tensors, const json_t *config) {
    printf("%-16s %-5s %9s  %-19s  %-19s%s\n", "shape", "type", "MiB", "loss as f16", "loss as bf16",
           "tensor");
    print_sorted(tensors);
    if (config == NULL)
        return;
    puts("\nA config for the largest matrix above. Its layout is kn if the model computes x @ W, and nk for "
         "x @ W.T:");
    json_dumpf(config, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
    putchar('\n');
}

bool command_inspect(struct cli *cli) {
    struct inspection inspection = {.cli = cli, .layout = LAYOUT_NOT_GIVEN};
    bool is_bf16 = false;
    const struct arg args[] = {
        {"tensor", "NAME", "look at this tensor alone", .text = &inspection.wanted},
        {"layout", NULL, "whether matrices are [N,K] or [K,N]; by default as their biases suggest, else nk",
         .choice = &inspection.layout, .choices = LAYOUT_CHOICES},
        {"bf16", NULL, "an .npy file's V2 values are bfloat16", .on = &is_bf16},
    };
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    inspection.tensors = json_array();
    struct array file = {0};
    bool ok = array_map(cli, &file, cli->argv[0]) && inspect_file(&inspection, &file, is_bf16);
    array_close(&file);
    json_t *config = ok ? make_config(inspection.tensors, cli->argv[0], is_bf16) : NULL;
    if (ok && cli->json)
        ok = print_reply(
            cli, json_pack("{sb sO sO?}", "ok", true, "tensors", inspection.tensors, "config", config));
    else if (ok)
        print_table(inspection.tensors, config);
    json_decref(config);
    json_decref(inspection.tensors);
    return ok;
}

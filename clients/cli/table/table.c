#include "clients/cli/table/table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

json_t *table_ask(struct cli *cli, struct table_request request, json_t *fields) {
    char *text = json_dumps(fields, JSON_COMPACT);
    json_decref(fields);
    request.fields = text;
    bool ok = (text != NULL || cli_fail(cli, FAILURE_USAGE, "names and text must be UTF-8")) &&
              (cli->client != NULL || cli_connect(cli, (mmd_options){.transport = MMD_TRANSPORT_PAYLOAD})) &&
              cli_check(cli, table_call(cli->client, &request));
    free(text);
    return ok ? cli_parse_reply(cli, cli->client->control.reply) : NULL;
}

bool table_look_up(struct cli *cli, const char *name, struct table_info *info) {
    json_t *reply = table_ask(cli, (struct table_request){.op = "tables", .table = name}, json_object());
    if (reply == NULL)
        return false;
    int dim = 0;
    json_int_t rows = 0;
    const char *metric = "";
    bool ok =
        json_unpack(reply, "{s[{sisssI}]}", "tables", "dim", &dim, "metric", &metric, "rows", &rows) == 0 &&
        dim > 0;
    *info = (struct table_info){name, (uint32_t)dim, strcmp(metric, "cosine") == 0, (uint64_t)rows};
    json_decref(reply);
    return ok || cli_fail(cli, FAILURE_SYSTEM, "cannot read the daemon's description of the table");
}

bool table_check_array(struct cli *cli, const struct array *array, const struct table_info *info,
                       uint64_t *rows) {
    const struct stored_tensor *tensor = &array->tensor;
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    if (tensor->element > ELEMENT_F64)
        return cli_fail(cli, FAILURE_FILE, "%s holds %s; vectors must be floats, so convert them first",
                        array->path, element_name(tensor->element));
    if (tensor->rank < 1 || tensor->rank > 2 || tensor->shape[tensor->rank - 1] != info->dim)
        return cli_fail(cli, FAILURE_FILE, "%s: the table wants the shape [ROWS,%" PRIu32 "], got %s",
                        array->path, info->dim, stored_tensor_shape_text(tensor, shape));
    *rows = tensor->rank == 2 ? tensor->shape[0] : 1;
    return true;
}

bool table_read_vector(struct cli *cli, const struct array *array, const struct table_info *info,
                       uint64_t row, float *to) {
    const struct stored_tensor *tensor = &array->tensor;
    const char *data = array->file + tensor->data_offset;
    size_t bytes = element_bytes(tensor->element);
    bool by_columns = tensor->fortran_order && tensor->rank == 2;
    if (!by_columns && tensor->element != ELEMENT_F64) {
        stored_tensor_widen(tensor, data + row * info->dim * bytes, to, info->dim);
        return true;
    }
    double *wide = malloc(info->dim * sizeof *wide);
    if (wide == NULL)
        return table_no_memory(cli);
    for (size_t i = 0; i < info->dim; i++)
        wide[i] = stored_tensor_value(
            tensor, data + (by_columns ? i * tensor->shape[0] + row : row * info->dim + i) * bytes);
    struct error error;
    bool ok =
        table_narrow_vector(wide, to, info->dim, info->is_cosine && tensor->element == ELEMENT_F64, &error);
    free(wide);
    return ok || cli_fail(cli, FAILURE_FILE, "%s: row %" PRIu64 ": %s", array->path, row, error.message);
}

const char *table_ids_path(const char *path, char ids_path[PATH_MAX]) {
    size_t bytes = strlen(path);
    if (bytes >= 4 && strcmp(path + bytes - 4, ".npy") == 0)
        bytes -= 4;
    (void)snprintf(ids_path, PATH_MAX, "%.*s.ids.npy", (int)bytes, path);
    return ids_path;
}

size_t table_mark_bytes(const char *text) {
    return strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

void table_show_progress(const char *doing, uint64_t rows, uint64_t total) {
    if (!isatty(STDERR_FILENO))
        return;
    (void)fputs("\r\033[K", stderr);
    if (doing != NULL)
        (void)fprintf(stderr, total != 0 ? "%s %" PRIu64 " of %" PRIu64 " rows" : "%s %" PRIu64 " rows",
                      doing, rows, total);
}

/* matmulctl backup, restore and export, which all go through a snapshot of the table. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "clients/cli/print.h"
#include "clients/cli/table/importer.h"
#include "clients/cli/table/snapshot.h"
#include "proto/npy.h"
#include "proto/safetensors.h"

enum { PROGRESS_ROWS = 1 << 13, SAFETENSORS_HEADER_BYTES = 248 };

/* An ordinary file is replaced whole or not at all, and is on disk when output_close returns. */
struct output {
    const char *path;
    char partial[PATH_MAX + 32]; /* empty if it is written in place */
    FILE *file;
};

static bool output_open(struct cli *cli, struct output *output, const char *path) {
    struct stat status;
    bool exists = lstat(path, &status) == 0;
    *output = (struct output){.path = path};
    if (strcmp(path, "-") == 0) {
        output->file = stdout;
    } else if (exists && !S_ISREG(status.st_mode)) {
        output->file = fopen(path, "we");
    } else {
        (void)snprintf(output->partial, sizeof output->partial, "%s.XXXXXX", path);
        int fd = mkostemp(output->partial, O_CLOEXEC);
        if (fd >= 0 && exists)
            (void)fchmod(fd, status.st_mode & 0777);
        output->file = fd >= 0 ? fdopen(fd, "w") : NULL;
    }
    return output->file != NULL || cli_fail(cli, FAILURE_FILE, "cannot write %s: %s", path, strerror(errno));
}

static bool put_in_place(struct output *output) {
    if (fsync(fileno(output->file)) != 0 || rename(output->partial, output->path) != 0)
        return false;
    int folder = open(dirname(output->partial), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    output->partial[0] = '\0';
    bool synced = folder >= 0 && fsync(folder) == 0;
    if (folder >= 0)
        close(folder);
    return synced;
}

static bool output_close(struct cli *cli, struct output *output, bool ok) {
    if (output->file == NULL)
        return ok;
    if (ok && (fflush(output->file) != 0 || ferror(output->file) ||
               (output->partial[0] != '\0' && !put_in_place(output))))
        ok = cli_fail(cli, FAILURE_FILE, "cannot write %s: %s", output->path, strerror(errno));
    if (output->partial[0] != '\0')
        (void)unlink(output->partial);
    if (output->file != stdout)
        (void)fclose(output->file);
    return ok;
}

static bool write_backup(struct snapshot *snapshot, FILE *file) {
    (void)fwrite(snapshot->mapping, 1, snapshot->mapping_bytes, file);
    return true;
}

/* False after the last row, and on a failure of the snapshot or the file. */
static bool next_row(struct snapshot *snapshot, FILE *file, uint64_t row) {
    if (ferror(file))
        return false;
    if (row % PROGRESS_ROWS == 0 && !isatty(fileno(file)))
        table_show_progress("wrote", row, snapshot->rows);
    return snapshot_next(snapshot) && snapshot->id >= 0;
}

static bool write_lines(struct snapshot *snapshot, FILE *file) {
    for (uint64_t row = 0; next_row(snapshot, file, row); row++) {
        json_t *attributes = snapshot_attributes(snapshot), *payload = snapshot_payload(snapshot);
        (void)fprintf(file, "{\"id\":%" PRId64 ",\"vector\":[", snapshot->id);
        for (uint32_t i = 0; i < snapshot->dim; i++) /* the point keeps the sign of a zero */
            (void)fprintf(file, snapshot->values[i] == 0 ? "%s%.1f" : "%s%.9g", i > 0 ? "," : "",
                          snapshot->values[i]);
        (void)fputs("],\"attributes\":", file);
        (void)json_dumpf(attributes, file, JSON_COMPACT);
        (void)fputs(",\"payload\":", file);
        (void)json_dumpf(payload, file, JSON_COMPACT | JSON_ENCODE_ANY);
        (void)fputs("}\n", file);
        json_decref(attributes);
        json_decref(payload);
    }
    return snapshot->cli->failure.kind == FAILURE_NONE;
}

/* Each is a pass over the whole snapshot. */
static bool write_column(struct snapshot *snapshot, FILE *file, bool of_ids) {
    sqlite3_reset(snapshot->scan);
    for (uint64_t row = 0; next_row(snapshot, file, row); row++)
        (void)fwrite(of_ids ? &snapshot->id : snapshot->vector,
                     of_ids ? sizeof snapshot->id : snapshot->dim * dtype_bytes(snapshot->dtype), 1, file);
    return snapshot->cli->failure.kind == FAILURE_NONE;
}

static bool write_npy(struct snapshot *snapshot, FILE *file, bool of_ids) {
    char header[NPY_WRITTEN_HEADER_BYTES];
    struct stored_tensor tensor = {.element = of_ids ? ELEMENT_I64 : element_of_dtype(snapshot->dtype),
                                   .rank = of_ids ? 1 : 2,
                                   .shape = {snapshot->rows, snapshot->dim}};
    (void)fwrite(header, npy_format_header(&tensor, header), 1, file);
    return write_column(snapshot, file, of_ids);
}

static bool write_npy_pair(struct snapshot *snapshot, FILE *file) {
    char path[PATH_MAX];
    struct output ids = {0};
    bool ok = write_npy(snapshot, file, false) && fflush(file) == 0 && !ferror(file) &&
              output_open(snapshot->cli, &ids, table_ids_path(snapshot->cli->argv[1], path)) &&
              write_npy(snapshot, ids.file, true);
    return output_close(snapshot->cli, &ids, ok) || ferror(file); /* the caller reports that */
}

static bool write_safetensors(struct snapshot *snapshot, FILE *file) {
    uint64_t rows = snapshot->rows, split = rows * sizeof(int64_t);
    char header[SAFETENSORS_HEADER_BYTES];
    (void)snprintf(header, sizeof header,
                   "{\"ids\":{\"dtype\":\"I64\",\"shape\":[%" PRIu64 "],\"data_offsets\":[0,%" PRIu64 "]},"
                   "\"vectors\":{\"dtype\":\"%s\",\"shape\":[%" PRIu64 ",%" PRIu32
                   "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}}",
                   rows, split, safetensors_type_name(element_of_dtype(snapshot->dtype)), rows, snapshot->dim,
                   split, split + rows * snapshot->dim * dtype_bytes(snapshot->dtype));
    (void)fwrite(&(uint64_t){sizeof header}, sizeof(uint64_t), 1, file);
    (void)fprintf(file, "%-*s", (int)sizeof header, header);
    return write_column(snapshot, file, true) && write_column(snapshot, file, false);
}

static bool save(struct cli *cli, bool (*write_file)(struct snapshot *, FILE *)) {
    struct snapshot snapshot = {0};
    struct output output = {0};
    bool ok = output_open(cli, &output, cli->argv[1]) && snapshot_take(&snapshot, cli, cli->argv[0]) &&
              write_file(&snapshot, output.file);
    ok = output_close(cli, &output, ok); /* while errno still has the cause of a failed write */
    table_show_progress(NULL, 0, 0);
    ok = ok && (strcmp(output.path, "-") == 0 ||
                print_reply(cli, json_pack("{sbsssI}", "ok", true, "table", cli->argv[0], "rows",
                                           (json_int_t)snapshot.rows)));
    snapshot_close(&snapshot);
    return ok;
}

bool command_backup(struct cli *cli) {
    return args_parse(cli, NULL, 0) && save(cli, write_backup);
}

bool command_export(struct cli *cli) {
    if (!args_parse(cli, NULL, 0))
        return false;
    const char *path = cli->argv[1], *ending = strrchr(path, '.') != NULL ? strrchr(path, '.') : "";
    if (strcmp(ending, ".npy") == 0)
        return save(cli, write_npy_pair);
    if (strcmp(ending, ".safetensors") == 0)
        return save(cli, write_safetensors);
    if (strcmp(ending, ".jsonl") == 0 || strcmp(path, "-") == 0)
        return save(cli, write_lines);
    return cli_fail(cli, FAILURE_USAGE,
                    "the file's name must end in .jsonl, .npy or .safetensors, got \"%s\"", path);
}

static bool send_rows(struct snapshot *snapshot, const struct table_info *table, bool replace) {
    struct importer importer;
    bool ok = importer_begin(&importer, snapshot->cli, table, snapshot->source, snapshot->rows);
    while (ok && (ok = snapshot_next(snapshot)) && snapshot->id >= 0) {
        json_t *attributes = snapshot_attributes(snapshot), *payload = snapshot_payload(snapshot);
        ok = attributes != NULL && payload != NULL &&
             importer_add(&importer, snapshot->id, snapshot->values, attributes, payload);
        json_decref(attributes);
        json_decref(payload);
    }
    return importer_end(&importer, ok, replace);
}

static bool restore(struct cli *cli, struct snapshot *snapshot, const char *name, bool replace) {
    json_object_set_new(snapshot->definition, "exist_ok", json_true());
    json_t *reply = table_ask(cli, (struct table_request){.op = "create_table", .table = name},
                              json_incref(snapshot->definition));
    bool created = json_is_true(json_object_get(reply, "created"));
    struct table_info table;
    bool ok = reply != NULL && table_look_up(cli, name, &table) &&
              (replace || table.rows == 0 ||
               cli_fail(cli, FAILURE_USAGE, "table \"%s\" has %" PRIu64 " rows; give --replace to lose them",
                        name, table.rows)) &&
              send_rows(snapshot, &table, replace);
    if (!ok && created && cli->failure.status != MMD_PENDING)
        (void)!mmd_table_drop(cli->client, name);
    json_decref(reply);
    return ok;
}

bool command_restore(struct cli *cli) {
    bool replace = false;
    const struct arg args[] = {
        {"replace", NULL, "replace the rows of a table that has some", .on = &replace}};
    struct snapshot snapshot = {0};
    bool ok = args_parse(cli, args, COUNT_OF(args)) && snapshot_open(&snapshot, cli, cli->argv[1]) &&
              restore(cli, &snapshot, cli->argv[0], replace);
    snapshot_close(&snapshot);
    return ok;
}

#include "clients/cli/table/importer.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "clients/cli/print.h"

enum { PART_BYTES = 8 << 20, PART_TEXT_BYTES = 256 << 10, VALUE_BYTES = 8 };

static volatile sig_atomic_t is_interrupted;

static void note_interrupt(int number) {
    (void)number;
    is_interrupted = 1;
}

/* The first Ctrl-C aborts the import, so that the daemon does not keep its rows until they expire. */
static void catch_interrupts(void (*handler)(int)) {
    struct sigaction before;
    if (sigaction(SIGINT, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(SIGINT, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESETHAND}, NULL);
}

static bool goes_on(struct importer *importer) {
    return !is_interrupted || cli_fail(importer->cli, FAILURE_SYSTEM, "interrupted; nothing was imported");
}

bool importer_begin(struct importer *importer, struct cli *cli, const struct table_info *table,
                    const char *source, uint64_t total) {
    size_t vector_bytes = table->dim * sizeof(float),
           capacity = PART_BYTES / (sizeof(int64_t) + vector_bytes);
    *importer = (struct importer){cli,
                                  *table,
                                  source,
                                  total,
                                  .wide_row = malloc(table->dim * sizeof(double)),
                                  .row = malloc(vector_bytes),
                                  .capacity = capacity,
                                  .ids = malloc(PART_BYTES),
                                  .vectors = malloc(capacity * vector_bytes),
                                  .attributes = json_object()};
    if (importer->wide_row == NULL || importer->row == NULL || importer->ids == NULL ||
        importer->vectors == NULL)
        return table_no_memory(cli);
    catch_interrupts(note_interrupt);
    return cli_check(cli, mmd_table_import_begin(cli->client, table->name, &importer->number));
}

/* Lengthens a list to `rows` with the value that keeps what a row has. */
static bool pad(json_t *list, size_t rows) {
    while (json_array_size(list) < rows) {
        if (json_array_append_new(list, json_object()) != 0)
            return false;
    }
    return true;
}

static bool blame_source(struct importer *importer) {
    struct failure *failure = &importer->cli->failure;
    if (failure->status != MMD_BAD_REQUEST && failure->status != MMD_TOO_LARGE)
        return false;
    struct failure cause = *failure;
    return cli_fail(importer->cli, cause.kind, "%s: %s; nothing was imported", importer->source,
                    cause.message);
}

static bool send_part(struct importer *importer) {
    size_t rows = importer->rows,
           vector_bytes = importer->has_vectors ? rows * importer->table.dim * sizeof(float) : 0;
    if (rows == 0)
        return true;
    bool ok = importer->payloads == NULL || pad(importer->payloads, rows);
    const char *name;
    json_t *list;
    json_object_foreach(importer->attributes, name, list) {
        ok = ok && pad(list, rows);
    }
    if (!ok)
        return table_no_memory(importer->cli);
    memcpy(importer->ids + rows, importer->vectors, vector_bytes);
    json_t *fields = json_pack("{sIsIss*soso*}", "import", (json_int_t)importer->number, "rows",
                               (json_int_t)rows, "dtype", importer->has_vectors ? "f32" : NULL, "attributes",
                               importer->attributes, "payloads", importer->payloads);
    importer->attributes = json_object();
    importer->payloads = NULL;
    importer->rows = importer->text_bytes = 0;
    importer->sent += rows;
    json_t *reply = table_ask(importer->cli,
                              (struct table_request){"upsert", importer->table.name, NULL, importer->ids,
                                                     rows * sizeof(int64_t) + vector_bytes},
                              fields);
    json_decref(reply);
    table_show_progress("sent", importer->sent, importer->total);
    return reply != NULL || blame_source(importer);
}

static bool append(struct importer *importer, json_t *list, json_t *value) {
    importer->text_bytes +=
        table_payload_room(value) + VALUE_BYTES * (importer->rows + 1 - json_array_size(list));
    return (pad(list, importer->rows) && json_array_append(list, value) == 0) ||
           table_no_memory(importer->cli);
}

bool importer_add(struct importer *importer, int64_t id, const float *vector, json_t *attributes,
                  json_t *payload) {
    bool is_full = importer->rows == importer->capacity || importer->text_bytes > PART_TEXT_BYTES ||
                   importer->rows * json_object_size(importer->attributes) > PART_TEXT_BYTES;
    if (!goes_on(importer) ||
        ((is_full || importer->has_vectors != (vector != NULL)) && !send_part(importer)))
        return false;
    const char *name;
    json_t *value;
    json_object_foreach(attributes, name, value) {
        if (json_object_get(importer->attributes, name) == NULL)
            json_object_set_new(importer->attributes, name, json_array());
        if (!append(importer, json_object_get(importer->attributes, name), value))
            return false;
    }
    if (payload != NULL && importer->payloads == NULL)
        importer->payloads = json_array();
    if (payload != NULL && !append(importer, importer->payloads, payload))
        return false;
    importer->has_vectors = vector != NULL;
    if (vector != NULL)
        memcpy(importer->vectors + importer->rows * importer->table.dim, vector,
               importer->table.dim * sizeof *vector);
    importer->ids[importer->rows++] = id;
    return true;
}

bool importer_end(struct importer *importer, bool ok, bool replace) {
    struct cli *cli = importer->cli;
    const char *name = importer->table.name;
    catch_interrupts(SIG_DFL);
    if (goes_on(importer) && ok && send_part(importer)) {
        table_show_progress("committing", importer->sent, 0);
        mmd_import_end how = replace ? MMD_IMPORT_REPLACE : MMD_IMPORT_COMMIT;
        ok = cli_check(cli, mmd_table_import_end(cli->client, name, importer->number, how)) ||
             blame_source(importer);
    } else {
        ok = false;
        if (importer->number != 0 && cli->failure.status != MMD_PENDING)
            (void)!mmd_table_import_end(cli->client, name, importer->number, MMD_IMPORT_ABORT);
    }
    table_show_progress(NULL, 0, 0);
    free(importer->wide_row);
    free(importer->row);
    free(importer->ids);
    free(importer->vectors);
    json_decref(importer->attributes);
    json_decref(importer->payloads);
    return ok && print_reply(cli, json_pack("{sbsssI}", "ok", true, "table", name, "rows",
                                            (json_int_t)importer->sent));
}

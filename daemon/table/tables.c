#include "daemon/table/tables.h"

#include <stdlib.h>

#include "daemon/support/metrics.h"
#include "daemon/table/imports.h"
#include "daemon/table/keeper.h"
#include "daemon/table/reads.h"
#include "daemon/table/writes.h"

enum runner { CALLER, KEEPER, WRITER, READER };

static const struct op_row {
    const char *name, *fields;
    enum runner runner;
    void (*run)(struct table_work *);
} ops[TABLE_OPS] = {
    [TABLE_CREATE] = {"create_table", "table dim metric dtype attributes exist_ok ", KEEPER, keeper_create},
    [TABLE_DROP] = {"drop_table", "table ", KEEPER, keeper_drop},
    [TABLE_LIST] = {"tables", "table ", CALLER, NULL},
    [TABLE_UPSERT] = {"upsert", "table ids vectors attributes payloads rows dim dtype payload_sizes import ",
                      WRITER, writes_run},
    [TABLE_DELETE] = {"delete", "table ids ", WRITER, writes_run},
    [TABLE_GET] = {"get", "table ids binary ", READER, reads_get},
    [TABLE_IDS] = {"ids", "table from count binary ", READER, reads_ids},
    [TABLE_IMPORT] = {"import", "table step import replace ", WRITER, imports_run},
    [TABLE_BACKUP] = {"backup", "table ", KEEPER, keeper_back_up},
};

bool tables_open(const struct tables_config *config, struct tables **opened, struct error *error) {
    struct tables *tables = calloc(1, sizeof *tables);
    if (tables == NULL)
        return table_out_of_memory(error);
    tables->config = *config;
    tables->device = (struct table_device){
        .backend = config->backend, .engine = config->engine, .lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_mutex_init(&tables->progress_lock, NULL);
    if (!table_worker_start(&tables->keeper, "table-keeper", error)) {
        free(tables);
        return false;
    }
    *opened = tables;
    return true;
}

static void prepare(struct tables *tables, struct table_job *job, void (*run)(struct table_work *)) {
    job->tables = tables;
    job->work.run = run;
    job->reply = NULL;
    job->result = NULL;
    job->result_bytes = 0;
    job->fd = -1;
}

void tables_load(struct tables *tables, struct table_job *job) {
    prepare(tables, job, keeper_load);
    (void)table_worker_post(&tables->keeper, &job->work);
}

void tables_cancel(struct tables *tables) {
    if (tables != NULL)
        tables->cancelled = true;
}

void tables_stop(struct tables *tables) {
    if (tables == NULL)
        return;
    table_worker_stop(&tables->checker);
    for (size_t i = 0; i < tables->count; i++)
        keeper_close_table(tables->open[i]);
    self_check_close(&tables->check);
}

void tables_close(struct tables *tables) {
    if (tables != NULL)
        table_worker_stop(&tables->keeper);
    free(tables);
}

json_t *tables_describe(const struct catalog *catalog) {
    json_t *list = json_array();
    for (size_t i = 0; i < catalog->table_count; i++) {
        if (json_array_append_new(list, keeper_describe(table_of(catalog->tables[i]))) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

/* False if the job is refused. */
static bool route(struct table_job *job, const struct catalog *catalog) {
    const struct op_row *op = &ops[job->op];
    if (!arguments_check_names(job->request.arguments, op->name, op->fields, &job->error))
        return false;
    if (op->runner == KEEPER)
        return table_worker_post(&job->tables->keeper, &job->work);
    struct catalog chosen = *catalog;
    struct matrix *matrix = NULL;
    if (job->name != NULL) {
        if ((matrix = request_find_table(job->name, catalog, &job->error)) == NULL)
            return false;
        chosen = (struct catalog){.tables = &matrix, .table_count = 1};
    }
    if (op->runner == CALLER) {
        table_job_end(job, true, json_pack("{so}", "tables", tables_describe(&chosen)));
        return true;
    }
    job->table = table_of(matrix);
    if (json_object_get(job->request.arguments, "import") != NULL)
        job->work.run = imports_run;
    return table_worker_post(op->runner == WRITER ? &job->table->writer : &job->table->reader, &job->work) ||
           error_set(&job->error, STATUS_UNKNOWN_MATRIX, "table \"%s\" has just been dropped", job->name);
}

void tables_submit(struct tables *tables, struct table_job *job) {
    prepare(tables, job, ops[job->op].run);
    struct registry_view view = {.registry = tables->config.registry};
    if (!route(job, registry_view_catalog(&view)))
        table_job_end(job, false, NULL);
    registry_view_close(&view);
}

bool tables_progress(struct tables *tables, struct tables_progress *progress) {
    pthread_mutex_lock(&tables->progress_lock);
    *progress = tables->progress;
    pthread_mutex_unlock(&tables->progress_lock);
    return progress->table[0] != '\0';
}

void tables_write_metrics(const struct catalog *catalog, FILE *out) {
    static const struct {
        const char *name, *type, *help;
    } families[] = {
        {"matmuld_table_rows", "gauge", "Live rows."},
        {"matmuld_table_device_bytes", "gauge", "Device memory that the table takes."},
        {"matmuld_table_disk_bytes", "gauge", "The size of the table's file, without its log."},
        {"matmuld_table_writes_total", "counter", "Upserts, deletes and imports that succeeded."},
        {"matmuld_table_commits_total", "counter", "Commits to the disk, which concurrent writes share."},
        {"matmuld_table_failed_writes_total", "counter",
         "Writes refused for their size, a full device or the disk."},
    };
    for (size_t family = 0; family < COUNT_OF(families); family++) {
        metrics_family(out, families[family].name, families[family].type, families[family].help);
        for (size_t i = 0; i < catalog->table_count; i++) {
            const struct matrix *matrix = catalog->tables[i];
            const struct table *table = table_of(matrix);
            const struct table_figures *figures = &table->figures;
            uint64_t values[COUNT_OF(families)] = {
                figures->rows,       table->copy.device->backend->tables->bytes(matrix->table),
                figures->disk_bytes, figures->writes,
                figures->commits,    figures->failed_writes};
            metrics_sample(out, families[family].name, METRICS_LABELS("table", matrix->name),
                           (double)values[family]);
        }
    }
}

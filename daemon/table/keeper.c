#include "daemon/table/keeper.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/support/log.h"
#include "daemon/table/imports.h"
#include "proto/clock.h"
#include "proto/utf8.h"

#define SUFFIX ".sqlite"
#define TEMPORARY ".tmp"

enum { LOAD_STEP_ROWS = 1 << 16, PATH_BYTES = PATH_MAX + 128 };

static const char *path_of(const struct tables *tables, const char *name, const char *suffix,
                           char path[PATH_BYTES]) {
    (void)snprintf(path, PATH_BYTES, "%s/%s%s", tables->folder, name, suffix);
    return path;
}

static bool fail(struct error *error, const char *verb, const char *path) {
    return error_set(error, STATUS_STORAGE_FAILED, "cannot %s %s: %m", verb, path);
}

static void remove_logs(const struct tables *tables, const char *name) {
    char path[PATH_BYTES];
    (void)unlink(path_of(tables, name, SUFFIX "-wal", path));
    (void)unlink(path_of(tables, name, SUFFIX "-shm", path));
}

static bool check_name(const char *name, struct error *error) {
    bool plain = name[0] != '\0' && strlen(name) <= MATRIX_NAME_MAX && name[utf8_valid_bytes(name)] == '\0';
    for (const unsigned char *at = (const unsigned char *)name; plain && *at != '\0'; at++)
        plain = *at >= ' ' && *at != 0x7f && *at != '/';
    return plain || error_set(error, STATUS_BAD_REQUEST,
                              "a name must be 1 to %d bytes of UTF-8, with no slash or control character",
                              MATRIX_NAME_MAX);
}

json_t *keeper_describe(const struct table *table) {
    const struct matrix *matrix = &table->copy.matrix;
    json_t *json = json_pack("{ss}", "name", matrix->name);
    json_t *figures = json_pack("{sIsIsI}", "rows", (json_int_t)table->figures.rows, "device_bytes",
                                (json_int_t)table->copy.device->backend->tables->bytes(matrix->table),
                                "disk_bytes", (json_int_t)table->figures.disk_bytes);
    if ((json_object_update_new(json, definition_to_json(&table->copy.definition)) |
         json_object_update_new(json, figures)) == 0)
        return json;
    json_decref(json);
    return NULL;
}

void keeper_close_table(struct table *table) {
    table_worker_stop(&table->writer);
    table_worker_stop(&table->reader);
    imports_expire(table, 0);
    database_close(table->reader_database);
    /* SQLite leaves the log of a file that has moved, and would apply it to the next file of that name. */
    if (table->writer_database != NULL && !table->is_being_dropped)
        database_trim_log(table->writer_database);
    database_close(table->writer_database);
    table->reader_database = table->writer_database = NULL;
    if (table->copy.device != NULL)
        device_copy_wait(&table->copy);
}

static void free_table(struct table_work *work) {
    struct table *table = CONTAINER_OF(work, struct table, freeing);
    device_copy_close(&table->copy);
    if (table->is_being_dropped)
        table->copy.device->dropped_count--;
    free(table);
}

static void on_released(struct matrix *matrix) {
    struct table *table = table_of(matrix);
    table->freeing.run = free_table;
    (void)table_worker_post(table->keeper, &table->freeing);
}

static void on_writer_tick(struct table_worker *writer) {
    imports_expire(CONTAINER_OF(writer, struct table, writer), IMPORT_IDLE_S);
}

static void show_progress(struct tables *tables, const char *name, uint64_t rows) {
    pthread_mutex_lock(&tables->progress_lock);
    (void)snprintf(tables->progress.table, sizeof tables->progress.table, "%s", name);
    tables->progress.rows = rows;
    tables->progress.steps++;
    pthread_mutex_unlock(&tables->progress_lock);
}

static bool load_rows(struct tables *tables, struct table *table, struct error *error) {
    struct device_copy *copy = &table->copy;
    struct database *database = table->writer_database;
    struct stored_row row;
    float scratch[TABLE_DIM_MAX];
    uint64_t rows = 0;
    bool ok = database_begin(database, error);
    while (ok && (ok = database_next(database, &row, error)) && row.id >= 0) {
        if (rows % LOAD_STEP_ROWS == 0 && (ok = table_goes_on(table, error)))
            show_progress(tables, copy->matrix.name, rows);
        ok = ok &&
             (definition_takes(&copy->definition, row.vector, scratch) ||
              error_set(error, STATUS_STORAGE_FAILED, "the row with id %" PRId64 " is damaged", row.id)) &&
             device_copy_reserve(copy, ++rows, error) && device_copy_set(copy, &row, SIZE_MAX, error);
    }
    show_progress(tables, "", 0);
    table->figures.rows = rows;
    table->figures.disk_bytes = database_bytes(database);
    database_rollback(database);
    device_copy_publish(copy);
    device_copy_wait(copy);
    return ok;
}

static bool run_check(struct tables *tables, struct error *error) {
    bool passed = self_check_run(&tables->check, &tables->device, error);
    if (!passed && error->status == STATUS_DEVICE_FAILED)
        engine_fail(tables->device.engine, error);
    return passed;
}

static void on_checker_tick(struct table_worker *checker) {
    struct error error;
    if (!run_check(CONTAINER_OF(checker, struct tables, checker), &error))
        log_line(LEVEL_ERROR, "%s", error.message);
}

/* The first check comes before any table serves, and the later ones with the checked products. */
static bool start_checks(struct tables *tables, struct error *error) {
    if (tables->checker.running)
        return true;
    tables->checker = (struct table_worker){.tick = on_checker_tick, .tick_ms = tables->config.probe_ms};
    return run_check(tables, error) && table_worker_start(&tables->checker, "table-check", error);
}

static struct table *open_table(struct tables *tables, const char *name, struct error *error) {
    struct table *table = calloc(1, sizeof *table);
    if (table == NULL) {
        table_out_of_memory(error);
        return NULL;
    }
    table->folder = tables->folder;
    table->cancelled = &tables->cancelled;
    table->keeper = &tables->keeper;
    table->copy.matrix.release = on_released;
    table->writer = (struct table_worker){.tick = on_writer_tick, .tick_ms = IMPORT_IDLE_S * 1000 / 10};
    char path[PATH_BYTES];
    path_of(tables, name, SUFFIX, path);
    if (!database_open(path, state_dir_is_read_only(tables->config.state_dir), &table->writer_database,
                       error) ||
        !database_open(path, true, &table->reader_database, error) || !start_checks(tables, error) ||
        !device_copy_open(&table->copy, &tables->device, name, database_definition(table->writer_database),
                          error) ||
        !load_rows(tables, table, error) || !table_worker_start(&table->writer, "table-write", error) ||
        !table_worker_start(&table->reader, "table-read", error) ||
        !registry_add_table(tables->config.registry, &table->copy.matrix, error)) {
        keeper_close_table(table);
        free_table(&table->freeing);
        return NULL;
    }
    matrix_release(&table->copy.matrix); /* the catalog's reference lasts until the keeper removes it */
    return tables->open[tables->count++] = table;
}

static bool check_count(const struct tables *tables, struct error *error) {
    return tables->count < TABLES_MAX ||
           error_set(error, STATUS_TOO_LARGE, "a daemon may have %d tables; drop one first", TABLES_MAX);
}

/* Cuts `suffix` off `name`, if it ends so. */
static bool cut_suffix(char *name, const char *suffix) {
    size_t bytes = strlen(name), suffix_bytes = strlen(suffix);
    if (bytes < suffix_bytes || strcmp(name + bytes - suffix_bytes, suffix) != 0)
        return false;
    name[bytes - suffix_bytes] = '\0';
    return true;
}

static bool load_file(struct tables *tables, char *name, struct error *error) {
    char path[PATH_BYTES];
    path_of(tables, name, "", path);
    if (!cut_suffix(name, SUFFIX)) {
        if (cut_suffix(name, TEMPORARY) && !state_dir_is_read_only(tables->config.state_dir))
            (void)unlink(path);
        return true;
    }
    uint64_t started_ns = clock_now_ns();
    struct table *table =
        check_name(name, error) && check_count(tables, error) ? open_table(tables, name, error) : NULL;
    if (table == NULL)
        return error_prefix(error,
                            "cannot load the table %s (move the file away to start without it): ", path);
    log_line(LEVEL_INFO, "table \"%s\": %" PRIu64 " rows loaded in %.2f s", name,
             (uint64_t)table->figures.rows, (double)(clock_now_ns() - started_ns) / 1e9);
    return true;
}

void keeper_load(struct table_work *work) {
    struct table_job *job = CONTAINER_OF(work, struct table_job, work);
    struct tables *tables = job->tables;
    struct dirent **entries = NULL;
    int count = state_dir_find(tables->config.state_dir, "tables", tables->folder)
                    ? scandir(tables->folder, &entries, NULL, alphasort)
                    : 0;
    bool ok = count >= 0 || fail(&job->error, "read", tables->folder);
    for (int i = 0; i < count; i++) {
        ok = ok && load_file(tables, entries[i]->d_name, &job->error);
        free(entries[i]);
    }
    free((void *)entries);
    table_job_end(job, ok, json_object());
}

static struct table **find(struct tables *tables, const char *name) {
    for (size_t i = 0; i < tables->count; i++) {
        if (strcmp(tables->open[i]->copy.matrix.name, name) == 0)
            return &tables->open[i];
    }
    return NULL;
}

static bool check_same(const struct table *table, const struct definition *wanted, bool exist_ok,
                       struct error *error) {
    const char *name = table->copy.matrix.name;
    if (!exist_ok)
        return error_set(error, STATUS_BAD_REQUEST, "table \"%s\" exists already; drop it, or set exist_ok",
                         name);
    json_t *has = definition_to_json(&table->copy.definition), *wants = definition_to_json(wanted);
    bool same = json_equal(has, wants);
    char *text = json_dumps(has, 0);
    error_set(error, STATUS_BAD_REQUEST, "table \"%s\" exists with another definition: %s", name,
              text != NULL ? text : "");
    free(text);
    json_decref(has);
    json_decref(wants);
    return same;
}

static bool check_no_matrix(const struct tables *tables, const char *name, struct error *error) {
    struct registry_view view = {.registry = tables->config.registry};
    bool taken = catalog_find(registry_view_catalog(&view), name) != NULL;
    registry_view_close(&view);
    return !taken ||
           error_set(error, STATUS_BAD_REQUEST, "\"%s\" is the name of a matrix; choose another", name);
}

/* The file gets its name only when it is whole. */
static struct table *create(struct tables *tables, const char *name, const struct definition *definition,
                            struct error *error) {
    char folder[PATH_MAX], draft[PATH_BYTES], path[PATH_BYTES];
    if (!check_name(name, error) || !check_count(tables, error) || !check_no_matrix(tables, name, error) ||
        !state_dir_make(tables->config.state_dir, "tables", folder, error))
        return NULL;
    if (tables->count == 0)
        memcpy(tables->folder, folder, sizeof folder);
    (void)unlink(path_of(tables, "create", TEMPORARY, draft));
    if (access(path_of(tables, name, SUFFIX, path), F_OK) == 0) {
        error_set(error, STATUS_STORAGE_FAILED,
                  "%s has appeared since the start; restart the daemon to load it", path);
        return NULL;
    }
    remove_logs(tables, name);
    struct table *table = NULL;
    if (database_create(draft, definition, error) &&
        (rename(draft, path) == 0 || fail(error, "rename", draft)) && state_dir_sync(folder, error) &&
        (table = open_table(tables, name, error)) != NULL) {
        log_line(LEVEL_INFO, "table \"%s\": created", name);
        return table;
    }
    (void)unlink(draft);
    (void)unlink(path);
    remove_logs(tables, name);
    return NULL;
}

void keeper_create(struct table_work *work) {
    struct table_job *job = CONTAINER_OF(work, struct table_job, work);
    struct table **existing = find(job->tables, job->name), *table = NULL;
    struct definition definition;
    bool exist_ok = false;
    if (definition_from_json(job->request.arguments, &definition, &job->error) &&
        arguments_flag(job->request.arguments, "exist_ok", &exist_ok, &job->error)) {
        if (existing == NULL)
            table = create(job->tables, job->name, &definition, &job->error);
        else if (check_same(*existing, &definition, exist_ok, &job->error))
            table = *existing;
    }
    json_t *reply = table != NULL
                        ? json_pack("{sbso}", "created", existing == NULL, "table", keeper_describe(table))
                        : NULL;
    table_job_end(job, table != NULL, reply);
}

static struct table **find_for(struct table_job *job) {
    struct registry_view view = {.registry = job->tables->config.registry};
    bool exists = request_find_table(job->name, registry_view_catalog(&view), &job->error) != NULL;
    registry_view_close(&view);
    return exists ? find(job->tables, job->name) : NULL;
}

static bool drop(struct tables *tables, struct table **place, struct error *error) {
    struct table *table = *place;
    struct matrix *matrix = &table->copy.matrix;
    char path[PATH_BYTES];
    table->is_being_dropped = true;
    if (unlink(path_of(tables, matrix->name, SUFFIX, path)) != 0 && errno != ENOENT) {
        table->is_being_dropped = false;
        return fail(error, "remove", path);
    }
    keeper_close_table(table);
    remove_logs(tables, matrix->name);
    /* The table is freed on this thread, and so not before this returns. */
    if (!registry_remove_table(tables->config.registry, matrix, error))
        return false;
    tables->device.dropped_count++;
    *place = tables->open[--tables->count];
    engine_wake(tables->device.engine);
    log_line(LEVEL_INFO, "table \"%s\": dropped", matrix->name);
    return state_dir_sync(tables->folder, error);
}

void keeper_drop(struct table_work *work) {
    struct table_job *job = CONTAINER_OF(work, struct table_job, work);
    struct table **place = find_for(job);
    table_job_end(job, place != NULL && drop(job->tables, place, &job->error), json_object());
}

/* The client gets a nameless file, since the daemon takes no path from it. */
void keeper_back_up(struct table_work *work) {
    struct table_job *job = CONTAINER_OF(work, struct table_job, work);
    char path[PATH_BYTES], copy[PATH_BYTES];
    struct database *database = NULL;
    struct stat status = {0};
    bool ok = find_for(job) != NULL &&
              database_open(path_of(job->tables, job->name, SUFFIX, path), true, &database, &job->error);
    if (ok) {
        ok = database_back_up(database, path_of(job->tables, "backup", TEMPORARY, copy),
                              &job->tables->cancelled, &job->error) &&
             (((job->fd = open(copy, O_RDONLY | O_CLOEXEC)) >= 0 && fstat(job->fd, &status) == 0) ||
              fail(&job->error, "open", copy));
        (void)unlink(copy);
    }
    database_close(database);
    table_job_end(job, ok, json_pack("{sI}", "size", (json_int_t)status.st_size));
}

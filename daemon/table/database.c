#include "daemon/table/database.h"

#include <inttypes.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "daemon/epilogue/builder.h"

enum { BUSY_MS = 5000, CANCEL_CHECK_STEPS = 10000, SPARE_DISK_BYTES = 32 << 20 };

/* Large pages waste less of the disk on rows of a few kilobytes. */
enum { PAGE_BYTES = 16384 };

enum statement {
    BEGIN,
    BEGIN_WRITE,
    COMMIT,
    UPDATE,
    INSERT,
    DELETE,
    FIND,
    SCAN,
    IDS,
    SET_PAYLOAD,
    DELETE_PAYLOAD,
    FIND_PAYLOAD,
    SIZE,
    STATEMENTS
};

/* The parameters of UPDATE and INSERT. GIVEN has a bit for each attribute that the request sets. */
enum { PARAMETER_ID = 1, PARAMETER_VECTOR, PARAMETER_GIVEN, PARAMETER_A0 };

/* `each` is repeated for each attribute, with its column's number and its parameter's. */
static const struct statement_text {
    const char *start, *each, *end;
} texts[STATEMENTS] = {
    [BEGIN] = {.start = "BEGIN"},
    [BEGIN_WRITE] = {.start = "BEGIN IMMEDIATE"}, /* after a read, SQLite would not wait for the lock */
    [COMMIT] = {.start = "COMMIT"},
    [UPDATE] = {"UPDATE rows SET vector = coalesce(?2, vector)", ", a# = iif(?3 >> # & 1, ?$, a#)",
                " WHERE id = ?1"},
    [INSERT] = {"INSERT INTO rows VALUES (?1, ?2", ", ?$", ")"},
    [DELETE] = {.start = "DELETE FROM rows WHERE id = ?1"},
    [FIND] = {"SELECT id, vector", ", a#", " FROM rows WHERE id = ?1"},
    [SCAN] = {"SELECT id, vector", ", a#", " FROM rows"},
    [IDS] = {.start = "SELECT id FROM rows WHERE id >= ?1 ORDER BY id LIMIT ?2"},
    [SET_PAYLOAD] = {.start = "REPLACE INTO payloads VALUES (?1, ?2)"},
    [DELETE_PAYLOAD] = {.start = "DELETE FROM payloads WHERE id = ?1"},
    [FIND_PAYLOAD] = {.start = "SELECT payload FROM payloads WHERE id = ?1"},
    [SIZE] = {.start = "PRAGMA page_count"},
};

struct database {
    sqlite3 *connection;
    sqlite3_stmt *statements[STATEMENTS];
    struct definition definition;
    uint64_t bytes_before_write;
};

static bool fail(sqlite3 *connection, struct error *error) {
    int code = sqlite3_errcode(connection), number = sqlite3_system_errno(connection);
    if (code == SQLITE_NOMEM)
        return table_out_of_memory(error);
    if (code == SQLITE_FULL)
        return error_set(error, STATUS_STORAGE_FAILED,
                         "the disk of the state folder is full; make room on it, or drop a table");
    bool has_cause = (code == SQLITE_IOERR || code == SQLITE_CANTOPEN) && number != 0;
    return error_set(error, STATUS_STORAGE_FAILED, "SQLite: %s%s%s", sqlite3_errmsg(connection),
                     has_cause ? ": " : "", has_cause ? strerror(number) : "");
}

static bool execute(sqlite3 *connection, const char *sql, struct error *error) {
    return sqlite3_exec(connection, sql, NULL, NULL, NULL) == SQLITE_OK || fail(connection, error);
}

static bool prepare(sqlite3 *connection, struct statement_text text, uint32_t attribute_count,
                    sqlite3_stmt **statement, struct error *error) {
    struct builder builder = {0};
    builder_append(&builder, span_of(text.start));
    for (uint32_t i = 0; text.each != NULL && i < attribute_count; i++) {
        for (const char *at = text.each; *at != '\0'; at++) {
            if (*at == '#' || *at == '$')
                builder_print(&builder, "%u", *at == '#' ? i : PARAMETER_A0 + i);
            else
                builder_append(&builder, (struct span){at, 1});
        }
    }
    builder_append(&builder, span_of(text.end != NULL ? text.end : ""));
    bool ok = builder.failed
                  ? table_out_of_memory(error)
                  : sqlite3_prepare_v2(connection, builder.string, -1, statement, NULL) == SQLITE_OK ||
                        fail(connection, error);
    free(builder.string);
    return ok;
}

/* Runs a statement that gives no rows. */
static bool run(sqlite3_stmt *statement, struct error *error) {
    bool ok = sqlite3_step(statement) == SQLITE_DONE || fail(sqlite3_db_handle(statement), error);
    sqlite3_reset(statement);
    return ok;
}

static bool run_once(sqlite3 *connection, struct statement_text text, uint32_t attribute_count,
                     const char *parameter, struct error *error) {
    sqlite3_stmt *statement = NULL;
    if (!prepare(connection, text, attribute_count, &statement, error))
        return false;
    sqlite3_bind_text(statement, 1, parameter, -1, SQLITE_STATIC);
    bool ok = run(statement, error);
    sqlite3_finalize(statement);
    return ok;
}

static bool connect_to(const char *path, int flags, sqlite3 **connection, struct error *error) {
    return sqlite3_open_v2(path, connection, flags | SQLITE_OPEN_NOMUTEX, NULL) == SQLITE_OK ||
           fail(*connection, error);
}

bool database_create(const char *path, const struct definition *definition, struct error *error) {
    char start[512];
    (void)snprintf(start, sizeof start,
                   "PRAGMA page_size = %d; PRAGMA journal_mode = MEMORY; PRAGMA synchronous = FULL; BEGIN;"
                   "PRAGMA application_id = %d; PRAGMA user_version = %d;"
                   "CREATE TABLE definition (json TEXT NOT NULL);"
                   "CREATE TABLE payloads (id INTEGER PRIMARY KEY, payload BLOB NOT NULL)",
                   PAGE_BYTES, TABLE_FILE_ID, TABLE_FILE_FORMAT);
    struct statement_text rows = {"CREATE TABLE rows (id INTEGER PRIMARY KEY, vector BLOB NOT NULL", ", a#",
                                  ")"};
    json_t *json = definition_to_json(definition);
    char *text = json_dumps(json, JSON_COMPACT);
    sqlite3 *connection = NULL;
    bool ok = (text != NULL || table_out_of_memory(error)) &&
              connect_to(path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, &connection, error) &&
              execute(connection, start, error) &&
              run_once(connection, rows, definition->attribute_count, NULL, error) &&
              run_once(connection, (struct statement_text){.start = "INSERT INTO definition VALUES (?1)"}, 0,
                       text, error) &&
              execute(connection, "COMMIT", error);
    sqlite3_close(connection);
    free(text);
    json_decref(json);
    return ok;
}

/* Leaves `*statement` at the query's first row, for the caller to finalize. */
static bool query(sqlite3 *connection, const char *sql, sqlite3_stmt **statement, struct error *error) {
    return prepare(connection, (struct statement_text){.start = sql}, 0, statement, error) &&
           (sqlite3_step(*statement) == SQLITE_ROW || fail(connection, error));
}

static bool check_format(sqlite3 *connection, struct error *error) {
    sqlite3_stmt *marks = NULL;
    bool ok = query(connection, "SELECT * FROM pragma_application_id, pragma_user_version", &marks, error);
    if (ok && sqlite3_column_int(marks, 0) != TABLE_FILE_ID)
        ok = error_set(error, STATUS_STORAGE_FAILED, "it is not a table of matmuld's");
    if (ok && sqlite3_column_int(marks, 1) != TABLE_FILE_FORMAT)
        ok = error_set(error, STATUS_STORAGE_FAILED,
                       "it has format %d, and this release reads format %d; run the release that wrote it",
                       sqlite3_column_int(marks, 1), TABLE_FILE_FORMAT);
    sqlite3_finalize(marks);
    return ok;
}

static bool read_definition(struct database *database, struct error *error) {
    sqlite3_stmt *statement = NULL;
    bool ok = query(database->connection, "SELECT json FROM definition", &statement, error);
    json_t *json = ok ? json_loads((const char *)sqlite3_column_text(statement, 0), 0, NULL) : NULL;
    if (ok && !definition_from_json(json, &database->definition, error))
        ok = error_set(error, STATUS_STORAGE_FAILED, "its definition is damaged");
    json_decref(json);
    sqlite3_finalize(statement);
    return ok;
}

static bool set_up(struct database *database, bool read_only, struct error *error) {
    sqlite3 *connection = database->connection;
    sqlite3_busy_timeout(connection, BUSY_MS);
    /* With the log's files left in place, a table opens on a full disk. */
    sqlite3_file_control(connection, "main", SQLITE_FCNTL_PERSIST_WAL, &(int){1});
    bool ok = check_format(connection, error) && read_definition(database, error) &&
              execute(connection, "PRAGMA temp_store = MEMORY", error) &&
              (read_only || execute(connection,
                                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                                    "PRAGMA journal_size_limit = 33554432",
                                    error));
    for (size_t i = 0; ok && i < STATEMENTS; i++)
        ok = prepare(connection, texts[i], database->definition.attribute_count, &database->statements[i],
                     error);
    return ok;
}

bool database_open(const char *path, bool read_only, struct database **opened, struct error *error) {
    struct database *database = calloc(1, sizeof *database);
    if (database == NULL)
        return table_out_of_memory(error);
    if (!connect_to(path, read_only ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE, &database->connection,
                    error) ||
        !set_up(database, read_only, error)) {
        database_close(database);
        return false;
    }
    *opened = database;
    return true;
}

void database_close(struct database *database) {
    if (database == NULL)
        return;
    for (size_t i = 0; i < STATEMENTS; i++)
        sqlite3_finalize(database->statements[i]);
    sqlite3_close(database->connection);
    free(database);
}

const struct definition *database_definition(const struct database *database) {
    return &database->definition;
}

bool database_begin(struct database *database, struct error *error) {
    return run(database->statements[BEGIN], error);
}

bool database_commit(struct database *database, struct error *error) {
    return run(database->statements[COMMIT], error);
}

void database_rollback(struct database *database) {
    for (size_t i = 0; i < STATEMENTS; i++)
        sqlite3_reset(database->statements[i]);
    if (!sqlite3_get_autocommit(database->connection))
        sqlite3_exec(database->connection, "ROLLBACK", NULL, NULL, NULL);
}

void database_trim_log(struct database *database) {
    sqlite3_busy_timeout(database->connection, 0);
    sqlite3_wal_checkpoint_v2(database->connection, NULL, SQLITE_CHECKPOINT_TRUNCATE, NULL, NULL);
    sqlite3_busy_timeout(database->connection, BUSY_MS);
}

uint64_t database_bytes(struct database *database) {
    struct stat status;
    return stat(sqlite3_db_filename(database->connection, "main"), &status) == 0 ? (uint64_t)status.st_size
                                                                                 : 0;
}

/* What the file will hold once its log is emptied into it, with this transaction's changes so far. */
static bool read_size(struct database *database, uint64_t *bytes, struct error *error) {
    sqlite3_stmt *statement = database->statements[SIZE];
    bool ok = sqlite3_step(statement) == SQLITE_ROW || fail(database->connection, error);
    *bytes = (uint64_t)sqlite3_column_int64(statement, 0) * PAGE_BYTES;
    sqlite3_reset(statement);
    return ok;
}

bool database_begin_write(struct database *database, struct error *error) {
    return run(database->statements[BEGIN_WRITE], error) &&
           read_size(database, &database->bytes_before_write, error);
}

bool database_check_growth(struct database *database, struct error *error) {
    uint64_t bytes = 0;
    struct statvfs disk;
    if (!read_size(database, &bytes, error))
        return false;
    return bytes <= database->bytes_before_write ||
           statvfs(sqlite3_db_filename(database->connection, "main"), &disk) != 0 ||
           disk.f_blocks == 0 || /* some file systems give no figures */
           database_bytes(database) + disk.f_bavail * disk.f_frsize >= bytes + SPARE_DISK_BYTES ||
           error_set(error, STATUS_STORAGE_FAILED,
                     "the disk of the state folder is too full: this write would leave less than the %d MiB "
                     "kept for deletes; make room on it, delete rows, or drop a table",
                     SPARE_DISK_BYTES >> 20);
}

bool database_check_in_place(struct database *database, struct error *error) {
    int has_moved = 0;
    sqlite3_file_control(database->connection, "main", SQLITE_FCNTL_HAS_MOVED, &has_moved);
    return !has_moved ||
           error_set(
               error, STATUS_STORAGE_FAILED,
               "%s was removed or replaced, so the write would be lost; put it back, or restart the daemon",
               sqlite3_db_filename(database->connection, "main"));
}

static sqlite3_stmt *with_id(struct database *database, enum statement which, int64_t id) {
    sqlite3_stmt *statement = database->statements[which];
    sqlite3_reset(statement);
    sqlite3_bind_int64(statement, PARAMETER_ID, id);
    return statement;
}

static void bind_value(sqlite3_stmt *statement, int parameter, enum attribute_type type,
                       const json_t *value) {
    double real = 0;
    if (rows_value_is_kept(value) || json_is_null(value))
        sqlite3_bind_null(statement, parameter);
    else if (type == ATTRIBUTE_STR)
        sqlite3_bind_text(statement, parameter, json_string_value(value), (int)json_string_length(value),
                          SQLITE_STATIC);
    else if (type == ATTRIBUTE_FLOAT && table_float_from_json(value, &real))
        sqlite3_bind_double(statement, parameter, real);
    else
        sqlite3_bind_int64(statement, parameter, json_integer_value(value) + json_is_true(value));
}

static bool write_row(struct database *database, enum statement which, const struct rows *rows, size_t row,
                      struct error *error) {
    const struct definition *definition = &database->definition;
    size_t bytes = definition_vector_bytes(definition);
    sqlite3_stmt *statement = with_id(database, which, rows->ids.ids[row]);
    sqlite3_bind_blob(statement, PARAMETER_VECTOR, rows->vectors != NULL ? rows->vectors + row * bytes : NULL,
                      (int)bytes, SQLITE_STATIC);
    uint64_t given = 0;
    for (uint32_t i = 0; i < definition->attribute_count; i++) {
        given |= (uint64_t)!rows_value_is_kept(json_array_get(rows->columns[i], row)) << i;
        bind_value(statement, PARAMETER_A0 + (int)i, definition->attributes[i].type,
                   json_array_get(rows->columns[i], row));
    }
    if (definition->attribute_count > 0)
        sqlite3_bind_int64(statement, PARAMETER_GIVEN, (int64_t)given);
    return run(statement, error);
}

static bool write_payload(struct database *database, int64_t id, struct row_payload payload,
                          struct error *error) {
    if (payload.is_kept)
        return true;
    sqlite3_stmt *statement = with_id(database, payload.start != NULL ? SET_PAYLOAD : DELETE_PAYLOAD, id);
    if (payload.start != NULL)
        sqlite3_bind_blob(statement, 2, payload.start, (int)payload.bytes, SQLITE_STATIC);
    return run(statement, error);
}

bool database_upsert(struct database *database, const struct rows *rows, uint64_t *count,
                     struct error *error) {
    for (size_t row = 0; row < rows->ids.count; row++) {
        if (!write_row(database, UPDATE, rows, row, error))
            return false;
        bool is_new = sqlite3_changes(database->connection) == 0;
        if (is_new && rows->vectors == NULL) {
            error_set(error, STATUS_BAD_REQUEST, "the table has no such row, and a new one needs a vector");
            return rows_blame(rows, row, error);
        }
        if ((is_new && !write_row(database, INSERT, rows, row, error)) ||
            (rows->payloads != NULL &&
             !write_payload(database, rows->ids.ids[row], rows->payloads[row], error)))
            return false;
        *count += is_new;
    }
    return true;
}

bool database_delete(struct database *database, const struct id_list *ids, uint64_t *count,
                     struct error *error) {
    for (size_t i = 0; i < ids->count; i++) {
        if (!run(with_id(database, DELETE, ids->ids[i]), error))
            return false;
        *count += (uint64_t)sqlite3_changes(database->connection);
        if (!run(with_id(database, DELETE_PAYLOAD, ids->ids[i]), error))
            return false;
    }
    return true;
}

bool database_clear(struct database *database, struct error *error) {
    return execute(database->connection, "DELETE FROM rows; DELETE FROM payloads", error);
}

/* False for a value of the wrong type. */
static bool read_value(sqlite3_stmt *statement, int column, enum attribute_type type,
                       struct stored_value *value) {
    static const int stored[] = {[ATTRIBUTE_INT] = SQLITE_INTEGER,
                                 [ATTRIBUTE_FLOAT] = SQLITE_FLOAT,
                                 [ATTRIBUTE_STR] = SQLITE_TEXT,
                                 [ATTRIBUTE_BOOL] = SQLITE_INTEGER};
    int found = sqlite3_column_type(statement, column);
    *value = (struct stored_value){.is_null = found == SQLITE_NULL};
    if (found == SQLITE_TEXT) {
        value->text = (const char *)sqlite3_column_text(statement, column);
        value->text_bytes = (size_t)sqlite3_column_bytes(statement, column);
    } else if (found == SQLITE_FLOAT) {
        value->real = sqlite3_column_double(statement, column);
    } else {
        value->integer = sqlite3_column_int64(statement, column);
    }
    return value->is_null || (found == stored[type] && (found != SQLITE_TEXT || value->text != NULL));
}

static bool read_row(struct database *database, sqlite3_stmt *statement, struct stored_row *row,
                     struct error *error) {
    const struct definition *definition = &database->definition;
    int result = sqlite3_step(statement);
    row->id = -1;
    if (result != SQLITE_ROW)
        return result == SQLITE_DONE || fail(database->connection, error);
    row->id = sqlite3_column_int64(statement, 0);
    row->vector = sqlite3_column_blob(statement, 1);
    bool whole = row->id >= 0 && row->vector != NULL &&
                 (size_t)sqlite3_column_bytes(statement, 1) == definition_vector_bytes(definition);
    for (uint32_t i = 0; whole && i < definition->attribute_count; i++)
        whole = read_value(statement, 2 + (int)i, definition->attributes[i].type, &row->values[i]);
    return whole ||
           error_set(error, STATUS_STORAGE_FAILED, "the row with id %" PRId64 " is damaged", row->id);
}

bool database_find(struct database *database, int64_t id, struct stored_row *row, struct error *error) {
    return read_row(database, with_id(database, FIND, id), row, error);
}

bool database_next(struct database *database, struct stored_row *row, struct error *error) {
    return read_row(database, database->statements[SCAN], row, error);
}

bool database_payload(struct database *database, int64_t id, struct row_payload *payload,
                      struct error *error) {
    sqlite3_stmt *statement = with_id(database, FIND_PAYLOAD, id);
    int result = sqlite3_step(statement);
    *payload = (struct row_payload){0};
    if (result != SQLITE_ROW)
        return result == SQLITE_DONE || fail(database->connection, error);
    const char *start = sqlite3_column_blob(statement, 0); /* NULL if it is empty */
    if (start == NULL && sqlite3_errcode(database->connection) == SQLITE_NOMEM)
        return table_out_of_memory(error);
    *payload = (struct row_payload){.start = start != NULL ? start : "",
                                    .bytes = (size_t)sqlite3_column_bytes(statement, 0)};
    return true;
}

bool database_ids(struct database *database, int64_t from, int64_t count, struct id_list *ids,
                  struct error *error) {
    sqlite3_stmt *statement = with_id(database, IDS, from);
    sqlite3_bind_int64(statement, 2, count);
    int result;
    while ((result = sqlite3_step(statement)) == SQLITE_ROW) {
        if (!id_list_append(ids, &(int64_t){sqlite3_column_int64(statement, 0)}, 1, error))
            return false;
    }
    return result == SQLITE_DONE || fail(database->connection, error);
}

static int is_set(void *flag) {
    return *(const atomic_bool *)flag;
}

bool database_back_up(struct database *database, const char *path, const atomic_bool *cancelled,
                      struct error *error) {
    sqlite3_progress_handler(database->connection, CANCEL_CHECK_STEPS, is_set, (void *)cancelled);
    return run_once(database->connection, (struct statement_text){.start = "VACUUM INTO ?1"}, 0, path, error);
}

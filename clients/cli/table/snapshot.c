#include "clients/cli/table/snapshot.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { COLUMN_PAYLOAD, COLUMN_ID, COLUMN_VECTOR, COLUMN_A0, DIM_MAX = 1 << 20 };

static bool fail(struct snapshot *snapshot) {
    return cli_fail(snapshot->cli, FAILURE_FILE, "cannot read %s as a table's backup: %s", snapshot->source,
                    sqlite3_errmsg(snapshot->connection));
}

static bool prepare(struct snapshot *snapshot, const char *sql) {
    sqlite3_finalize(snapshot->scan);
    return sqlite3_prepare_v2(snapshot->connection, sql, -1, &snapshot->scan, NULL) == SQLITE_OK ||
           fail(snapshot);
}

static bool query(struct snapshot *snapshot, const char *sql) {
    return prepare(snapshot, sql) && (sqlite3_step(snapshot->scan) == SQLITE_ROW || fail(snapshot));
}

static bool start(struct snapshot *snapshot) {
    sqlite3_db_config(snapshot->connection, SQLITE_DBCONFIG_TRUSTED_SCHEMA, 0, NULL);
    if (!query(snapshot, "SELECT * FROM pragma_application_id, pragma_user_version"))
        return false;
    if (sqlite3_column_int(snapshot->scan, 0) != TABLE_FILE_ID)
        return cli_fail(snapshot->cli, FAILURE_FILE, "%s is not a table's backup", snapshot->source);
    if (sqlite3_column_int(snapshot->scan, 1) != TABLE_FILE_FORMAT)
        return cli_fail(snapshot->cli, FAILURE_FILE, "%s has format %d, and this release reads format %d",
                        snapshot->source, sqlite3_column_int(snapshot->scan, 1), TABLE_FILE_FORMAT);
    if (!query(snapshot, "SELECT json, (SELECT count(*) FROM rows) FROM definition"))
        return false;
    snapshot->definition = json_loads((const char *)sqlite3_column_text(snapshot->scan, 0), 0, NULL);
    snapshot->rows = (uint64_t)sqlite3_column_int64(snapshot->scan, 1);
    int dim = 0;
    const char *dtype = "";
    if (json_unpack(snapshot->definition, "{siss}", "dim", &dim, "dtype", &dtype) != 0 || dim < 1 ||
        dim > DIM_MAX || !dtype_parse(dtype, &snapshot->dtype))
        return cli_fail(snapshot->cli, FAILURE_FILE, "%s: the table's definition is damaged",
                        snapshot->source);
    snapshot->dim = (uint32_t)dim;
    snapshot->values = malloc(snapshot->dim * sizeof *snapshot->values);
    return (snapshot->values != NULL || table_no_memory(snapshot->cli)) &&
           prepare(snapshot,
                   "SELECT payload, rows.* FROM rows LEFT JOIN payloads USING (id) ORDER BY rows.id");
}

bool snapshot_open(struct snapshot *snapshot, struct cli *cli, const char *path) {
    *snapshot = (struct snapshot){.cli = cli, .source = path};
    return (sqlite3_open_v2(path, &snapshot->connection, SQLITE_OPEN_READONLY, NULL) == SQLITE_OK ||
            fail(snapshot)) &&
           start(snapshot);
}

/* SQLite opens no file that has no name, so it is given a mapping. */
bool snapshot_take(struct snapshot *snapshot, struct cli *cli, const char *table) {
    *snapshot = (struct snapshot){.cli = cli, .source = "the daemon's snapshot"};
    int fd = -1;
    if (!cli_connect(cli, (mmd_options){.transport = MMD_TRANSPORT_PAYLOAD}) ||
        !cli_check(cli, mmd_table_backup(cli->client, table, &fd)))
        return false;
    off_t bytes = lseek(fd, 0, SEEK_END);
    void *mapping = mmap(NULL, (size_t)bytes, PROT_READ, MAP_PRIVATE, fd, 0);
    if (mapping == MAP_FAILED)
        cli_fail(cli, FAILURE_SYSTEM, "cannot map %s: %s", snapshot->source, strerror(errno));
    close(fd);
    if (mapping == MAP_FAILED)
        return false;
    snapshot->mapping = mapping;
    snapshot->mapping_bytes = (size_t)bytes;
    if (sqlite3_open(":memory:", &snapshot->connection) != SQLITE_OK ||
        sqlite3_deserialize(snapshot->connection, "main", mapping, bytes, bytes,
                            SQLITE_DESERIALIZE_READONLY) != SQLITE_OK)
        return fail(snapshot);
    return start(snapshot);
}

void snapshot_close(struct snapshot *snapshot) {
    sqlite3_finalize(snapshot->scan);
    sqlite3_close(snapshot->connection);
    if (snapshot->mapping != NULL)
        munmap(snapshot->mapping, snapshot->mapping_bytes);
    json_decref(snapshot->definition);
    free(snapshot->values);
}

static bool refuse_row(struct snapshot *snapshot) {
    return cli_fail(snapshot->cli, FAILURE_FILE, "%s: the row with id %" PRId64 " is damaged",
                    snapshot->source, snapshot->id);
}

bool snapshot_next(struct snapshot *snapshot) {
    int result = sqlite3_step(snapshot->scan);
    snapshot->id = -1;
    if (result != SQLITE_ROW)
        return result == SQLITE_DONE || fail(snapshot);
    snapshot->id = sqlite3_column_int64(snapshot->scan, COLUMN_ID);
    snapshot->vector = sqlite3_column_blob(snapshot->scan, COLUMN_VECTOR);
    if (snapshot->id < 0 || (size_t)sqlite3_column_bytes(snapshot->scan, COLUMN_VECTOR) !=
                                snapshot->dim * dtype_bytes(snapshot->dtype))
        return refuse_row(snapshot);
    dtype_widen(snapshot->dtype, snapshot->vector, snapshot->values, snapshot->dim);
    return true;
}

static json_t *read_value(sqlite3_stmt *scan, int column, const char *type) {
    switch (sqlite3_column_type(scan, column)) {
    case SQLITE_NULL: return json_null();
    case SQLITE_FLOAT: return table_float_to_json(sqlite3_column_double(scan, column));
    case SQLITE_TEXT: return json_string((const char *)sqlite3_column_text(scan, column));
    case SQLITE_INTEGER:
        return type != NULL && strcmp(type, "bool") == 0 ? json_boolean(sqlite3_column_int64(scan, column))
                                                         : json_integer(sqlite3_column_int64(scan, column));
    default: return NULL;
    }
}

json_t *snapshot_attributes(struct snapshot *snapshot) {
    json_t *attributes = json_object(), *type;
    const char *name;
    int column = COLUMN_A0;
    json_object_foreach(json_object_get(snapshot->definition, "attributes"), name, type) {
        if (column == sqlite3_column_count(snapshot->scan) ||
            json_object_set_new(attributes, name,
                                read_value(snapshot->scan, column++, json_string_value(type))) != 0) {
            json_decref(attributes);
            refuse_row(snapshot);
            return NULL;
        }
    }
    return attributes;
}

json_t *snapshot_payload(struct snapshot *snapshot) {
    if (sqlite3_column_type(snapshot->scan, COLUMN_PAYLOAD) == SQLITE_NULL)
        return json_null();
    const void *payload = sqlite3_column_blob(snapshot->scan, COLUMN_PAYLOAD);
    json_t *json =
        table_payload_to_json(payload, (size_t)sqlite3_column_bytes(snapshot->scan, COLUMN_PAYLOAD));
    if (json == NULL)
        table_no_memory(snapshot->cli);
    return json;
}

/* One connection to a table's SQLite file, whose layout docs/tables.md gives. No text of a client's ever
 * becomes SQL: attributes are the columns a0, a1 and so on, and values are bound. One thread at a time; every
 * call may wait for the disk. Failures are STATUS_STORAGE_FAILED unless said. */
#ifndef DAEMON_TABLE_DATABASE_H
#define DAEMON_TABLE_DATABASE_H

#include <stdatomic.h>

#include "daemon/table/rows.h"

struct database;

/* Writes the file of an empty table, and syncs it. */
MUST_CHECK bool database_create(const char *path, const struct definition *definition, struct error *error);
MUST_CHECK bool database_open(const char *path, bool read_only, struct database **database,
                              struct error *error);
void database_close(struct database *database); /* NULL is ignored */
const struct definition *database_definition(const struct database *database);

/* A transaction. One that only reads ends with database_rollback. */
MUST_CHECK bool database_begin(struct database *database, struct error *error);
MUST_CHECK bool database_begin_write(struct database *database, struct error *error);
/* Fails if the write makes the file outgrow what the disk can take with some to spare. The log could then
 * never be emptied, and a delete, which needs room in the log, would fail too. */
MUST_CHECK bool database_check_growth(struct database *database, struct error *error);
/* Fails if the path no longer leads to the open file. */
MUST_CHECK bool database_check_in_place(struct database *database, struct error *error);
/* Returns once the changes are on disk. */
MUST_CHECK bool database_commit(struct database *database, struct error *error);
void database_rollback(struct database *database);
/* Gives back the disk that the write-ahead log has taken, if no reader is using it. */
void database_trim_log(struct database *database);
/* Without the log; 0 if that cannot be read. */
uint64_t database_bytes(struct database *database);

/* Each adds to `*count` the rows that it adds or removes. A new row with no vector is STATUS_BAD_REQUEST. */
MUST_CHECK bool database_upsert(struct database *database, const struct rows *rows, uint64_t *count,
                                struct error *error);
MUST_CHECK bool database_delete(struct database *database, const struct id_list *ids, uint64_t *count,
                                struct error *error);
MUST_CHECK bool database_clear(struct database *database, struct error *error);

struct stored_value {
    bool is_null;
    int64_t integer; /* of a bool too */
    double real;
    const char *text;
    size_t text_bytes;
};

/* It points into the connection, until the next call. */
struct stored_row {
    int64_t id; /* -1 for no row */
    const void *vector;
    struct stored_value values[TABLE_ATTRIBUTES_MAX];
};

/* These are for within a transaction. database_next gives every row in turn, and then none. */
MUST_CHECK bool database_find(struct database *database, int64_t id, struct stored_row *row,
                              struct error *error);
MUST_CHECK bool database_next(struct database *database, struct stored_row *row, struct error *error);
MUST_CHECK bool database_payload(struct database *database, int64_t id, struct row_payload *payload,
                                 struct error *error);
/* Appends the lowest `count` ids that are at least `from`. */
MUST_CHECK bool database_ids(struct database *database, int64_t from, int64_t count, struct id_list *ids,
                             struct error *error);

/* Writes a snapshot to a new file. Writers on other connections go on meanwhile. It fails soon after
 * `*cancelled` is set. */
MUST_CHECK bool database_back_up(struct database *database, const char *path, const atomic_bool *cancelled,
                                 struct error *error);

#endif

/* Reads a table's SQLite file, row by row in order of id. docs/tables.md gives its layout. One thread. */
#ifndef CLIENTS_CLI_TABLE_SNAPSHOT_H
#define CLIENTS_CLI_TABLE_SNAPSHOT_H

#include <sqlite3.h>

#include "clients/cli/table/table.h"

/* Starts zeroed, and needs snapshot_close whether or not it opened. */
struct snapshot {
    struct cli *cli;
    const char *source; /* for messages */
    json_t *definition; /* the fields of create_table */
    uint32_t dim;
    enum dtype dtype;
    uint64_t rows;

    /* The current row. `id` is -1 after the last. */
    int64_t id;
    const void *vector; /* of `dtype` */
    float *values;      /* the same, widened */

    sqlite3 *connection;
    sqlite3_stmt *scan;
    void *mapping;
    size_t mapping_bytes;
};

MUST_CHECK bool snapshot_open(struct snapshot *snapshot, struct cli *cli, const char *path);
/* Has the daemon make one. */
MUST_CHECK bool snapshot_take(struct snapshot *snapshot, struct cli *cli, const char *table);
void snapshot_close(struct snapshot *snapshot);

MUST_CHECK bool snapshot_next(struct snapshot *snapshot);
/* Of the current row, for the caller to release; NULL on failure. */
json_t *snapshot_attributes(struct snapshot *snapshot);
json_t *snapshot_payload(struct snapshot *snapshot);

#endif

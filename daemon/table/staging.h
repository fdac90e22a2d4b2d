/* The rows of an import, kept in a nameless file until its commit. They go to SQLite in the order of their
 * ids, since in any other a large import reads and writes a page for each row. The table's writer thread
 * only.
 */
#ifndef DAEMON_TABLE_STAGING_H
#define DAEMON_TABLE_STAGING_H

#include "daemon/table/transaction.h"

struct staged_row;

struct staging {
    uint64_t count; /* of rows */

    /* The rest is this module's own. */
    const struct table *table;
    FILE *file;
    uint64_t file_bytes;
    struct staged_row *rows;
    char buffer[64 << 10];
};

MUST_CHECK bool staging_open(struct staging *staging, const struct table *table, struct error *error);
/* Leaves `count`, and may be called again. */
void staging_close(struct staging *staging);

/* After a failure of either, the staging is fit only to be closed. */
MUST_CHECK bool staging_add(struct staging *staging, const struct rows *rows, struct error *error);
MUST_CHECK bool staging_upsert(struct staging *staging, struct transaction *transaction, struct error *error);

#endif

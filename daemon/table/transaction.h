/* Changes to a table that take effect together or not at all: first on disk, and then on the device, which is
 * given the changed rows as the file has them. The table's writer thread only. */
#ifndef DAEMON_TABLE_TRANSACTION_H
#define DAEMON_TABLE_TRANSACTION_H

#include "daemon/table/table.h"

struct transaction {
    struct table *table;
    uint64_t rows; /* in the table, with the changes so far */
    struct id_list written, removed;
    bool cleared;
};

/* Needs transaction_end even if it fails. */
MUST_CHECK bool transaction_begin(struct transaction *transaction, struct table *table, struct error *error);
MUST_CHECK bool transaction_upsert(struct transaction *transaction, const struct rows *rows,
                                   struct error *error);
/* Sorts `ids`. */
MUST_CHECK bool transaction_delete(struct transaction *transaction, struct id_list *ids, uint64_t *count,
                                   struct error *error);
MUST_CHECK bool transaction_clear(struct transaction *transaction, struct error *error);

/* Commits if `ok`, and else rolls back. If it returns true, every later search sees the changes. */
MUST_CHECK bool transaction_end(struct transaction *transaction, bool ok, struct error *error);

/* Counts and logs the outcome of a client's write. `error` is NULL for one that succeeded. */
void transaction_note_write(struct table *table, const struct error *error);

#endif

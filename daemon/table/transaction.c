#include "daemon/table/transaction.h"

#include <stdlib.h>

#include "daemon/support/log.h"

enum { LARGE_WRITE_ROWS = 1 << 16 };

bool transaction_begin(struct transaction *transaction, struct table *table, struct error *error) {
    *transaction = (struct transaction){.table = table, .rows = table->figures.rows};
    return database_begin_write(table->writer_database, error);
}

bool transaction_upsert(struct transaction *transaction, const struct rows *rows, struct error *error) {
    return id_list_append(&transaction->written, rows->ids.ids, rows->ids.count, error) &&
           database_upsert(transaction->table->writer_database, rows, &transaction->rows, error);
}

bool transaction_delete(struct transaction *transaction, struct id_list *ids, uint64_t *count,
                        struct error *error) {
    *count = 0;
    (void)id_list_sort(ids); /* so that each page is changed once */
    bool ok = id_list_append(&transaction->removed, ids->ids, ids->count, error) &&
              database_delete(transaction->table->writer_database, ids, count, error);
    transaction->rows -= *count;
    return ok;
}

bool transaction_clear(struct transaction *transaction, struct error *error) {
    transaction->cleared = true;
    transaction->rows = 0;
    return database_clear(transaction->table->writer_database, error);
}

/* Removals go first, so that the slots in use never exceed the rows that were reserved. */
static bool update_device(struct transaction *transaction, struct error *error) {
    struct device_copy *copy = &transaction->table->copy;
    struct database *database = transaction->table->writer_database;
    const struct id_list *removed = &transaction->removed, *written = &transaction->written;
    (void)id_list_sort(&transaction->written);
    bool ok = !transaction->cleared || device_copy_clear(copy, error);
    for (size_t i = 0; ok && i < removed->count; i++)
        ok = device_copy_remove(copy, removed->ids[i], removed->count - i, error);
    ok = ok && database_begin(database, error);
    for (size_t i = 0; ok && i < written->count; i++) {
        struct stored_row row;
        ok = database_find(database, written->ids[i], &row, error) &&
             (row.id < 0 || device_copy_set(copy, &row, written->count - i, error));
    }
    database_rollback(database);
    if (ok)
        device_copy_publish(copy);
    return ok;
}

/* The file has the write and the device does not. Only a restart, which rebuilds the copy, mends that. */
static bool give_up(struct table *table, struct error *error) {
    error->status = STATUS_DEVICE_FAILED;
    error_prefix(
        error, "table \"%s\" has a write on disk that could not reach the device: ", table->copy.matrix.name);
    engine_fail(table->copy.device->engine, error);
    return false;
}

bool transaction_end(struct transaction *transaction, bool ok, struct error *error) {
    struct table *table = transaction->table;
    ok = ok && (!engine_vitals(table->copy.device->engine, 0).failed ||
                error_set(error, STATUS_DEVICE_FAILED, "the device failed, and the daemon is about to exit"));
    ok = ok && database_check_growth(table->writer_database, error);
    ok = ok && (database_check_in_place(table->writer_database, error) || table->is_being_dropped);
    /* All at once, so that a write which the device has no room for keeps none of its memory. */
    ok = ok && device_copy_reserve(&table->copy, transaction->rows, error) &&
         database_commit(table->writer_database, error);
    if (ok) {
        ok = update_device(transaction, error) || give_up(table, error);
        table->figures.rows = transaction->rows;
        table->figures.commits++;
    } else {
        database_rollback(table->writer_database);
    }
    if ((!ok && error->status == STATUS_STORAGE_FAILED) || transaction->cleared ||
        transaction->written.count + transaction->removed.count >= LARGE_WRITE_ROWS)
        database_trim_log(table->writer_database);
    table->figures.disk_bytes = database_bytes(table->writer_database);
    free(transaction->written.ids);
    free(transaction->removed.ids);
    return ok;
}

void transaction_note_write(struct table *table, const struct error *error) {
    if (error == NULL) {
        table->figures.writes++;
    } else if (error->status == STATUS_STORAGE_FAILED || error->status == STATUS_TOO_LARGE ||
               error->status == STATUS_OVERLOADED) {
        table->figures.failed_writes++;
        log_line(LEVEL_WARNING, "table \"%s\" refused a write: %s", table->copy.matrix.name, error->message);
    }
}

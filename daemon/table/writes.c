#include "daemon/table/writes.h"

#include <stdlib.h>

#include "daemon/table/transaction.h"

enum { GROUP_WRITES = 128, GROUP_ROWS = 4096 };

struct write {
    struct table_job *job;
    struct rows rows; /* a delete has only the ids */
    uint64_t removed;
};

static bool is_write(const struct table_work *work) {
    return work->run == writes_run;
}

static void end_write(struct write *write, bool ok) {
    struct table_job *job = write->job;
    rows_free(&write->rows);
    transaction_note_write(job->table, ok ? NULL : &job->error);
    table_job_end(job, ok,
                  job->op == TABLE_DELETE ? json_pack("{sI}", "removed", (json_int_t)write->removed)
                                          : json_object());
}

static bool decode(struct write *write) {
    struct table_job *job = write->job;
    if (job->op == TABLE_DELETE)
        return id_list_decode(job->request, 0, &write->rows.ids, &job->error);
    return rows_decode(job->request, &job->table->copy.definition, 0, &write->rows, &job->error);
}

static bool commit(struct write *writes, size_t count, struct error *error) {
    struct transaction transaction;
    bool ok = transaction_begin(&transaction, writes->job->table, error);
    for (struct write *write = writes; ok && write < writes + count; write++)
        ok = write->job->op == TABLE_DELETE
                 ? transaction_delete(&transaction, &write->rows.ids, &write->removed, error)
                 : transaction_upsert(&transaction, &write->rows, error);
    return transaction_end(&transaction, ok, error);
}

void writes_run(struct table_work *work) {
    struct table *table = CONTAINER_OF(work, struct table_job, work)->table;
    struct write writes[GROUP_WRITES];
    size_t count = 0, rows = 0;
    do {
        struct write *write = &writes[count];
        *write = (struct write){.job = CONTAINER_OF(work, struct table_job, work)};
        if (decode(write))
            rows += writes[count++].rows.ids.count;
        else
            end_write(write, false);
    } while (count < GROUP_WRITES && rows < GROUP_ROWS &&
             (work = table_worker_take_if(&table->writer, is_write)));

    /* If they fail together, each is tried alone, so that one write's fault is not another's. */
    struct error error;
    bool together = count > 1 && commit(writes, count, &error);
    for (size_t i = 0; i < count; i++)
        end_write(&writes[i], together || commit(&writes[i], 1, &writes[i].job->error));
}

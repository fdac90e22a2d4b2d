#include "daemon/table/imports.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>

#include "daemon/table/staging.h"
#include "proto/clock.h"

struct import {
    struct import *next;
    int64_t number;
    uint64_t used_ns;
    struct staging staging;
};

static void discard(struct import **link) {
    struct import *import = *link;
    *link = import->next;
    staging_close(&import->staging);
    free(import);
}

void imports_expire(struct table *table, uint64_t idle_s) {
    for (struct import **link = &table->imports; *link != NULL;) {
        if ((clock_now_ns() - (*link)->used_ns) / 1000000000 >= idle_s)
            discard(link);
        else
            link = &(*link)->next;
    }
}

static bool begin(struct table *table, struct error *error) {
    size_t count = 0;
    for (const struct import *other = table->imports; other != NULL; other = other->next)
        count++;
    if (count == IMPORTS_MAX)
        return error_set(error, STATUS_OVERLOADED,
                         "the table has %d imports under way; one that is idle ends after %d s", IMPORTS_MAX,
                         IMPORT_IDLE_S);
    uint64_t random = 0;
    if (getrandom(&random, sizeof random, 0) < 0)
        return error_set(error, STATUS_OVERLOADED, "cannot get a random number: %m");
    struct import *import = malloc(sizeof *import);
    if (import == NULL)
        return table_out_of_memory(error);
    if (!staging_open(&import->staging, table, error)) {
        free(import);
        return false;
    }
    /* Random, so that a restarted daemon does not take it for another; and exact as an f64. */
    import->number = (int64_t)(random >> 12) + 1;
    import->used_ns = clock_now_ns();
    import->next = table->imports;
    table->imports = import;
    return true;
}

static bool add(struct import *import, struct table_job *job) {
    struct rows rows;
    bool ok =
        rows_decode(job->request, &job->table->copy.definition, import->staging.count, &rows, &job->error) &&
        staging_add(&import->staging, &rows, &job->error);
    rows_free(&rows);
    import->used_ns = clock_now_ns();
    return ok;
}

static bool commit(struct import *import, struct table *table, bool replace, struct error *error) {
    struct transaction transaction;
    bool ok = transaction_begin(&transaction, table, error) &&
              (!replace || transaction_clear(&transaction, error)) &&
              staging_upsert(&import->staging, &transaction, error);
    staging_close(&import->staging); /* which makes room for the log to be copied into the table's file */
    return transaction_end(&transaction, ok, error);
}

static struct import **find(struct table_job *job) {
    int64_t number = 0;
    if (!arguments_require(job->request.arguments, "import", &job->error) ||
        !arguments_integer(job->request.arguments, "import", 1, INT64_MAX, &number, &job->error))
        return NULL;
    for (struct import **link = &job->table->imports; *link != NULL; link = &(*link)->next) {
        if ((*link)->number == number)
            return link;
    }
    error_set(&job->error, STATUS_BAD_REQUEST,
              "import %" PRId64
              " is not under way: it ended, failed or was idle for %d s, or the daemon restarted",
              number, IMPORT_IDLE_S);
    return NULL;
}

enum step { STEP_ADD, STEP_BEGIN, STEP_COMMIT, STEP_ABORT };

static bool read_step(struct table_job *job, enum step *step, bool *replace) {
    static const char *const names[] = {
        [STEP_BEGIN] = "begin", [STEP_COMMIT] = "commit", [STEP_ABORT] = "abort"};
    const char *name = json_string_value(json_object_get(job->request.arguments, "step"));
    *step = STEP_ADD;
    for (enum step known = STEP_BEGIN; name != NULL && known <= STEP_ABORT; known++)
        *step = strcmp(name, names[known]) == 0 ? known : *step;
    if (job->op == TABLE_IMPORT && *step == STEP_ADD)
        return error_set(&job->error, STATUS_BAD_REQUEST, "step must be \"begin\", \"commit\" or \"abort\"");
    return arguments_flag(job->request.arguments, "replace", replace, &job->error) &&
           (!*replace || *step == STEP_COMMIT ||
            error_set(&job->error, STATUS_BAD_REQUEST, "\"replace\" goes with the step \"commit\""));
}

void imports_run(struct table_work *work) {
    struct table_job *job = CONTAINER_OF(work, struct table_job, work);
    struct import **link = NULL;
    enum step step;
    bool replace = false;
    if (read_step(job, &step, &replace))
        link = step != STEP_BEGIN ? find(job) : begin(job->table, &job->error) ? &job->table->imports : NULL;
    if (link == NULL) {
        table_job_end(job, false, NULL);
        return;
    }
    bool ok = step == STEP_ADD ? add(*link, job)
                               : step != STEP_COMMIT || commit(*link, job->table, replace, &job->error);
    if (step == STEP_COMMIT || !ok)
        transaction_note_write(job->table, ok ? NULL : &job->error);
    json_t *reply = json_pack("{sIsI}", "import", (json_int_t)(*link)->number, "rows",
                              (json_int_t)(*link)->staging.count);
    /* A refused part ends the import, so that the rest cannot be committed without it. */
    if (!ok || step == STEP_COMMIT || step == STEP_ABORT)
        discard(link);
    table_job_end(job, ok, reply);
}

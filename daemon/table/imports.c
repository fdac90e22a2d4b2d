#include "daemon/table/imports.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "daemon/table/transaction.h"
#include "proto/clock.h"

struct import {
    struct import *next;
    int64_t number;
    uint64_t requests, rows, used_ns;
    FILE *file; /* for each request: a record, its JSON and its payload */
};

struct record {
    size_t json_bytes, body_bytes;
};

static void discard(struct import **link) {
    struct import *import = *link;
    *link = import->next;
    (void)fclose(import->file);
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

static bool fail(struct error *error) {
    return error_set(error, STATUS_STORAGE_FAILED, "cannot keep the import in the state folder: %m");
}

static bool begin(struct table *table, struct error *error) {
    size_t count = 0;
    for (const struct import *other = table->imports; other != NULL; other = other->next)
        count++;
    if (count == IMPORTS_MAX)
        return error_set(error, STATUS_OVERLOADED,
                         "the table has %d imports under way; one that is idle ends after %d s", IMPORTS_MAX,
                         IMPORT_IDLE_S);
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/import-XXXXXX.tmp", table->folder);
    int fd = mkostemps(path, sizeof ".tmp" - 1, O_CLOEXEC);
    uint64_t random = 0;
    struct import *import = calloc(1, sizeof *import);
    if (fd < 0 || unlink(path) != 0 || import == NULL || getrandom(&random, sizeof random, 0) < 0 ||
        (import->file = fdopen(fd, "w+")) == NULL) {
        fail(error);
        if (fd >= 0)
            (void)close(fd);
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
    struct message_parts request = job->request;
    struct rows rows;
    bool ok = rows_decode(request, &job->table->copy.definition, import->rows, &rows, &job->error);
    import->rows += rows.ids.count;
    import->requests++;
    rows_free(&rows);
    if (ok && import->rows > TABLE_SLOTS_MAX)
        return error_set(&job->error, STATUS_TOO_LARGE, "a table may have %d rows", TABLE_SLOTS_MAX);
    char *json = ok ? json_dumps(request.arguments, JSON_COMPACT) : NULL;
    if (json == NULL)
        return ok && table_out_of_memory(&job->error);
    struct record record = {strlen(json), request.body_bytes};
    ok = (fwrite(&record, sizeof record, 1, import->file) == 1 && fputs(json, import->file) >= 0 &&
          (request.body_bytes == 0 || fwrite(request.body, request.body_bytes, 1, import->file) == 1) &&
          fflush(import->file) == 0) ||
         fail(&job->error);
    free(json);
    import->used_ns = clock_now_ns();
    return ok;
}

static bool replay_request(FILE *file, struct transaction *transaction, struct error *error) {
    struct record record;
    errno = EIO; /* the reason for a short read */
    if (fread(&record, sizeof record, 1, file) != 1)
        return fail(error);
    char *bytes = malloc(record.json_bytes + record.body_bytes);
    if (bytes == NULL)
        return table_out_of_memory(error);
    bool ok = fread(bytes, record.json_bytes + record.body_bytes, 1, file) == 1 || fail(error);
    json_t *arguments = ok ? json_loadb(bytes, record.json_bytes, 0, NULL) : NULL;
    struct rows rows = {0};
    ok = ok && (arguments != NULL || table_out_of_memory(error)) &&
         rows_decode((struct message_parts){arguments, bytes + record.json_bytes, record.body_bytes},
                     &transaction->table->copy.definition, transaction->written.count, &rows, error) &&
         transaction_upsert(transaction, &rows, error);
    rows_free(&rows);
    json_decref(arguments);
    free(bytes);
    return ok;
}

static bool commit(struct import *import, struct table *table, bool replace, struct error *error) {
    struct transaction transaction;
    bool ok = transaction_begin(&transaction, table, error) &&
              (fseek(import->file, 0, SEEK_SET) == 0 || fail(error)) &&
              (!replace || transaction_clear(&transaction, error));
    for (uint64_t i = 0; ok && i < import->requests; i++) {
        ok = table_goes_on(table, error) && replay_request(import->file, &transaction, error);
        /* What has been read makes room for the log, on file systems that have holes. */
        (void)fallocate(fileno(import->file), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                        ftello(import->file));
    }
    int64_t repeated = ok ? id_list_sort(&transaction.written) : -1;
    if (repeated >= 0)
        ok = error_set(error, STATUS_BAD_REQUEST, "the id %" PRId64 " comes twice", repeated);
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
    json_t *reply =
        json_pack("{sIsI}", "import", (json_int_t)(*link)->number, "rows", (json_int_t)(*link)->rows);
    /* A refused part ends the import, so that the rest cannot be committed without it. */
    if (!ok || step == STEP_COMMIT || step == STEP_ABORT)
        discard(link);
    table_job_end(job, ok, reply);
}

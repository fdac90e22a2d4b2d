#include "daemon/table/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

struct staged_row {
    int64_t id;
    uint64_t offset; /* of its record */
    uint32_t number, bytes;
};

/* In the file, the vector, the attributes and the payload follow it. */
struct record {
    uint32_t vector_bytes, attribute_bytes, payload_bytes;
    uint16_t has_payload, keeps_payload;
};

static bool fail(struct error *error) {
    return error_set(error, STATUS_STORAGE_FAILED, "cannot keep the import in the state folder: %m");
}

bool staging_open(struct staging *staging, const struct table *table, struct error *error) {
    *staging = (struct staging){.table = table};
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/import-XXXXXX.tmp", table->folder);
    int fd = mkostemps(path, sizeof ".tmp" - 1, O_CLOEXEC);
    if (fd >= 0 && unlink(path) == 0 && (staging->file = fdopen(fd, "w")) != NULL) {
        setbuffer(staging->file, staging->buffer, sizeof staging->buffer);
        return true;
    }
    fail(error);
    if (fd >= 0)
        (void)close(fd);
    return false;
}

void staging_close(struct staging *staging) {
    if (staging->file != NULL)
        (void)fclose(staging->file);
    free(staging->rows);
    staging->file = NULL;
    staging->rows = NULL;
}

/* The columns of this row alone, as a JSON list of lists; NULL if memory ran out. */
static char *attributes_text(const struct rows *rows, size_t row, uint32_t count) {
    json_t *columns = json_array();
    bool ok = true;
    for (uint32_t i = 0; ok && i < count; i++)
        ok = json_array_append_new(columns, json_pack("[O*]", json_array_get(rows->columns[i], row))) == 0;
    char *text = ok ? json_dumps(columns, JSON_COMPACT) : NULL;
    json_decref(columns);
    return text;
}

static bool append(struct staging *staging, const void *start, size_t bytes) {
    staging->file_bytes += bytes;
    return bytes == 0 || fwrite(start, bytes, 1, staging->file) == 1;
}

static bool add_row(struct staging *staging, const struct rows *rows, size_t row, struct error *error) {
    const struct definition *definition = &staging->table->copy.definition;
    char *attributes = attributes_text(rows, row, definition->attribute_count);
    if (attributes == NULL)
        return table_out_of_memory(error);
    struct row_payload payload =
        rows->payloads != NULL ? rows->payloads[row] : (struct row_payload){.is_kept = true};
    struct record record = {rows->vectors != NULL ? (uint32_t)definition_vector_bytes(definition) : 0,
                            (uint32_t)strlen(attributes), (uint32_t)payload.bytes, payload.start != NULL,
                            payload.is_kept};
    uint64_t offset = staging->file_bytes;
    bool ok = (append(staging, &record, sizeof record) &&
               (rows->vectors == NULL ||
                append(staging, rows->vectors + row * record.vector_bytes, record.vector_bytes)) &&
               append(staging, attributes, record.attribute_bytes) &&
               append(staging, payload.start, payload.bytes)) ||
              fail(error);
    staging->rows[staging->count] = (struct staged_row){rows->ids.ids[row], offset, (uint32_t)staging->count,
                                                        (uint32_t)(staging->file_bytes - offset)};
    staging->count++;
    free(attributes);
    return ok;
}

bool staging_add(struct staging *staging, const struct rows *rows, struct error *error) {
    uint64_t count = staging->count + rows->ids.count;
    if (count > TABLE_SLOTS_MAX)
        return error_set(error, STATUS_TOO_LARGE, "a table may have %d rows", TABLE_SLOTS_MAX);
    struct staged_row *grown = realloc(staging->rows, (count + 1) * sizeof *grown);
    if (grown == NULL)
        return table_out_of_memory(error);
    staging->rows = grown;
    for (size_t row = 0; row < rows->ids.count; row++) {
        if (!add_row(staging, rows, row, error))
            return false;
    }
    return fflush(staging->file) == 0 || fail(error);
}

static int compare_rows(const void *left, const void *right) {
    const struct staged_row *a = left, *b = right;
    if (a->id != b->id)
        return a->id < b->id ? -1 : 1;
    return (a->number > b->number) - (a->number < b->number);
}

/* `rows` has the id and the number of the one row that `record` holds. */
static bool upsert_record(const struct record *record, struct rows rows, struct transaction *transaction,
                          struct error *error) {
    const char *vector = (const char *)(record + 1), *attributes = vector + record->vector_bytes;
    json_t *columns = json_loadb(attributes, record->attribute_bytes, 0, NULL);
    if (columns == NULL)
        return table_out_of_memory(error);
    struct row_payload payload = {record->has_payload ? attributes + record->attribute_bytes : NULL,
                                  record->payload_bytes, record->keeps_payload};
    rows.vectors = record->vector_bytes > 0 ? vector : NULL;
    rows.payloads = &payload;
    for (size_t i = 0; i < json_array_size(columns); i++)
        rows.columns[i] = json_array_get(columns, i);
    bool ok = transaction_upsert(transaction, &rows, error);
    json_decref(columns);
    return ok;
}

static bool upsert_row(const struct staging *staging, struct staged_row *row, struct transaction *transaction,
                       struct error *error) {
    struct rows rows = {.ids = {&row->id, 1, 1}, .first_row = row->number};
    if (row > staging->rows && row[-1].id == row->id) {
        error_set(error, STATUS_BAD_REQUEST, "the id comes twice");
        return rows_blame(&rows, 0, error);
    }
    struct record *record = malloc(row->bytes);
    if (record == NULL)
        return table_out_of_memory(error);
    errno = EIO; /* the reason for a short read */
    bool ok = pread(fileno(staging->file), record, row->bytes, (off_t)row->offset) == row->bytes
                  ? upsert_record(record, rows, transaction, error)
                  : fail(error);
    free(record);
    return ok;
}

bool staging_upsert(struct staging *staging, struct transaction *transaction, struct error *error) {
    if (staging->count > 1)
        qsort(staging->rows, staging->count, sizeof *staging->rows, compare_rows);
    bool ok = true;
    for (uint64_t i = 0; ok && i < staging->count; i++)
        ok = table_goes_on(staging->table, error) &&
             upsert_row(staging, &staging->rows[i], transaction, error);
    return ok;
}

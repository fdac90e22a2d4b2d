/* The public calls for tables. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "clients/c/table_call.h"
#include "clients/c/table_fields.h"
#include "proto/arithmetic.h"

static const char *const metrics[] = {[MMD_DOT] = "dot", [MMD_COSINE] = "cosine", [MMD_L2] = "l2"};

static mmd_status read_count(struct scan object, uint64_t *count) {
    return count == NULL || scan_count(object, count) ? MMD_OK
                                                      : FAIL(MMD_PROTOCOL, "the reply lacks a number");
}

static mmd_status out_of_memory(void) {
    return FAIL(MMD_NO_RESOURCES, "out of memory for a table's rows");
}

/* Closes `fields`, and sends them with the request. */
static mmd_status call_with(mmd_client *client, struct table_request request, struct fields *fields) {
    mmd_status status = fields_close(fields);
    request.fields = fields->text;
    if (status == MMD_OK)
        status = table_call(client, &request);
    free(fields->text);
    return status;
}

static mmd_status check_array(const void *array, size_t count, const char *name) {
    if (count > UINT32_MAX || (array == NULL && count > 0))
        return FAIL(MMD_INVALID, "wanted %zu %s at %p", count, name, array);
    return MMD_OK;
}

mmd_status mmd_table_create(mmd_client *client, const mmd_table *table) {
    mmd_status status = failure_check_struct(table, sizeof *table, true, "mmd_table");
    if (status != MMD_OK ||
        (status = check_array(table->attributes, table->attribute_count, "attributes")) != MMD_OK)
        return status;
    if (table->metric > MMD_L2 || table->dtype > MMD_F32 || (table->flags & ~(uint32_t)MMD_EXIST_OK) != 0)
        return FAIL(MMD_INVALID, "mmd_table has an unknown metric, dtype or flag");
    struct fields fields;
    fields_open(&fields);
    fields_key(&fields, "dim");
    fields_print(&fields, "%" PRIu32 ",\"metric\":\"%s\",\"dtype\":\"%s\",\"exist_ok\":%s", table->dim,
                 metrics[table->metric], dtype_name(table->dtype != 0 ? (enum dtype)table->dtype : DTYPE_F32),
                 table->flags & MMD_EXIST_OK ? "true" : "false");
    fields_begin_object(&fields, "attributes");
    for (const mmd_column *column = table->attributes; column != table->attributes + table->attribute_count;
         column++) {
        fields_key(&fields, column->name);
        fields_text(&fields, fields_type_name(column->type) != NULL ? fields_type_name(column->type) : "", "",
                    0);
    }
    fields_end_object(&fields);
    return call_with(client, (struct table_request){.op = "create_table", .table = table->name}, &fields);
}

mmd_status mmd_table_drop(mmd_client *client, const char *table) {
    return table_call(client, &(struct table_request){.op = "drop_table", .table = table});
}

mmd_status mmd_tables(mmd_client *client, const char **json) {
    mmd_status status = table_call(client, &(struct table_request){.op = "tables"});
    if (json != NULL)
        *json = status == MMD_OK ? client->control.reply : NULL;
    return status;
}

static uint32_t find_word(struct scan json, const char *(*word_of)(uint32_t)) {
    char word[16];
    scan_text(json, word, sizeof word);
    uint32_t number = 0;
    while (word_of(number) != NULL && strcmp(word_of(number), word) != 0)
        number++;
    return number;
}

static const char *metric_name(uint32_t metric) {
    return metric < COUNT_OF(metrics) ? metrics[metric] : NULL;
}

/* From an object of names and types. */
static mmd_status read_columns(mmd_client *client, struct scan types, mmd_column **columns, size_t *count) {
    struct scan rest = types, name;
    for (*count = 0; scan_found(scan_next_member(&rest, &name));)
        ++*count;
    *columns = table_reply_alloc(&client->control.table, *count * (sizeof **columns + MMD_NAME_BYTES));
    if (*columns == NULL)
        return out_of_memory();
    for (size_t i = 0; i < *count; i++) {
        char *text = (char *)(*columns + *count) + i * MMD_NAME_BYTES;
        (*columns)[i] =
            (mmd_column){.name = text, .type = find_word(scan_next_member(&types, &name), fields_type_name)};
        scan_text(name, text, MMD_NAME_BYTES);
    }
    return MMD_OK;
}

mmd_status mmd_table_describe(mmd_client *client, const char *name, mmd_table *table) {
    mmd_status status = failure_check_struct(table, sizeof *table, false, "mmd_table");
    if (status != MMD_OK ||
        (status = table_call(
             client, &(struct table_request){.op = "tables", .table = name != NULL ? name : ""})) != MMD_OK)
        return status;
    struct scan list = control_reply_member(client, "tables"), entry = scan_next(&list);
    uint64_t dim = 0;
    mmd_column *columns = NULL;
    if (!scan_count(scan_member(entry, "dim"), &dim) ||
        !scan_count(scan_member(entry, "rows"), &table->rows) ||
        !message_dtype(scan_member(entry, "dtype"), &table->dtype))
        return FAIL(MMD_PROTOCOL, "cannot read the daemon's description of the table");
    status = read_columns(client, scan_member(entry, "attributes"), &columns, &table->attribute_count);
    table->flags = 0;
    table->name = name;
    table->dim = (uint32_t)dim;
    table->metric = find_word(scan_member(entry, "metric"), metric_name);
    table->attributes = columns;
    return status;
}

/* The ids, the vectors and the payloads, in memory that the caller frees; NULL if there is none. */
static char *join_rows(const mmd_rows *rows, size_t vector_bytes, size_t *bytes) {
    *bytes = rows->count * sizeof *rows->ids + vector_bytes;
    for (size_t i = 0; rows->payloads != NULL && i < rows->count; i++) {
        if (rows->payloads[i].data != NULL && __builtin_add_overflow(*bytes, rows->payloads[i].bytes, bytes))
            return NULL;
    }
    char *joined = *bytes < TENSOR_BYTES_MAX ? malloc(*bytes + 1) : NULL;
    if (joined == NULL || rows->count == 0)
        return joined;
    char *end = mempcpy(joined, rows->ids, rows->count * sizeof *rows->ids);
    if (rows->vectors != NULL)
        end = mempcpy(end, rows->vectors, vector_bytes);
    for (size_t i = 0; rows->payloads != NULL && i < rows->count; i++) {
        if (rows->payloads[i].data != NULL)
            end = mempcpy(end, rows->payloads[i].data, rows->payloads[i].bytes);
    }
    return joined;
}

static void describe_rows(struct fields *fields, const mmd_rows *rows) {
    fields_key(fields, "rows");
    fields_print(fields, "%zu", rows->count);
    if (rows->vectors != NULL)
        fields_print(fields, ",\"dim\":%" PRIu32 ",\"dtype\":\"%s\"", rows->dim,
                     dtype_name((enum dtype)rows->dtype));
    if (rows->import_id != 0)
        fields_print(fields, ",\"import\":%" PRIu64, rows->import_id);
    fields_begin_object(fields, "attributes");
    for (size_t i = 0; i < rows->attribute_count; i++) {
        fields_key(fields, rows->attributes[i].name);
        fields_list(fields, &rows->attributes[i], rows->count);
    }
    fields_end_object(fields);
    if (rows->payloads == NULL)
        return;
    fields_print(fields, ",\"payload_sizes\":[");
    for (size_t i = 0; i < rows->count; i++) {
        if (rows->payloads[i].data != NULL)
            fields_print(fields, "%s%zu", i > 0 ? "," : "", rows->payloads[i].bytes);
        else
            fields_print(fields, "%snull", i > 0 ? "," : "");
    }
    fields_print(fields, "]");
}

mmd_status mmd_table_upsert(mmd_client *client, const char *table, const mmd_rows *rows) {
    size_t vector_bytes = 0, bytes = 0;
    mmd_status status = failure_check_struct(rows, sizeof *rows, true, "mmd_rows");
    if (status != MMD_OK || (status = check_array(rows->ids, rows->count, "ids")) != MMD_OK ||
        (status = check_array(rows->attributes, rows->attribute_count, "attributes")) != MMD_OK ||
        (rows->vectors != NULL &&
         (status = message_check_tensor(rows->count, rows->dim, rows->dtype, &vector_bytes)) != MMD_OK))
        return status;
    char *joined = join_rows(rows, vector_bytes, &bytes);
    if (joined == NULL)
        return out_of_memory();
    struct fields fields;
    fields_open(&fields);
    describe_rows(&fields, rows);
    status = call_with(client, (struct table_request){"upsert", table, NULL, joined, bytes}, &fields);
    free(joined);
    return status;
}

static mmd_status call_with_ids(mmd_client *client, const char *op, const char *table, const char *fields,
                                const int64_t *ids, size_t count) {
    mmd_status status = check_array(ids, count, "ids");
    struct table_request request = {op, table, fields, count > 0 ? (const void *)ids : "",
                                    count * sizeof *ids};
    return status == MMD_OK ? table_call(client, &request) : status;
}

mmd_status mmd_table_delete(mmd_client *client, const char *table, const int64_t *ids, size_t count,
                            uint64_t *removed) {
    mmd_status status = call_with_ids(client, "delete", table, NULL, ids, count);
    return status == MMD_OK ? read_count(control_reply_member(client, "removed"), removed) : status;
}

static mmd_status read_column(mmd_client *client, struct scan list, mmd_column *column, size_t count) {
    char *memory = table_reply_alloc(&client->control.table,
                                     count * (sizeof(int64_t) + 1) + (size_t)(list.end - list.at));
    if (memory == NULL)
        return out_of_memory();
    column->values = memory;
    column->present = (uint8_t *)memory + count * sizeof(int64_t);
    char *texts = memory + count * (sizeof(int64_t) + 1);
    for (size_t row = 0; row < count; row++)
        fields_read_value(scan_next(&list), column, row, &texts);
    return MMD_OK;
}

static mmd_status read_payloads(mmd_client *client, size_t offset, mmd_rows *rows) {
    mmd_payload *payloads = table_reply_alloc(&client->control.table, rows->count * sizeof *payloads);
    if (payloads == NULL)
        return out_of_memory();
    struct scan sizes = control_reply_member(client, "payload_sizes");
    size_t end = client->control.table.payload_bytes;
    for (size_t i = 0; i < rows->count; i++) {
        uint64_t bytes = 0;
        bool present = scan_count(scan_next(&sizes), &bytes);
        if (offset > end || bytes > end - offset)
            return FAIL(MMD_PROTOCOL, "the reply to get is too short");
        payloads[i] = (mmd_payload){present ? client->control.table.payload + offset : NULL, bytes};
        offset += bytes;
    }
    rows->payloads = payloads;
    return MMD_OK;
}

mmd_status mmd_table_get(mmd_client *client, const char *table, const int64_t *ids, size_t count,
                         mmd_rows *rows) {
    mmd_status status = failure_check_struct(rows, sizeof *rows, false, "mmd_rows");
    if (status != MMD_OK ||
        (status = call_with_ids(client, "get", table, "{\"binary\":true}", ids, count)) != MMD_OK)
        return status;
    *rows =
        (mmd_rows){.size = rows->size, .count = count, .ids = ids, .vectors = client->control.table.payload};
    uint64_t dim = 0;
    if (!scan_count(control_reply_member(client, "dim"), &dim) || dim > MATRIX_K_MAX ||
        !message_dtype(control_reply_member(client, "dtype"), &rows->dtype))
        return FAIL(MMD_PROTOCOL, "the reply to get lacks its dim or dtype");
    rows->dim = (uint32_t)dim;
    mmd_column found = {.type = MMD_BOOL}, *columns = NULL;
    status = read_column(client, control_reply_member(client, "found"), &found, count);
    rows->found = found.values;
    if (status == MMD_OK)
        status =
            read_columns(client, control_reply_member(client, "types"), &columns, &rows->attribute_count);
    rows->attributes = columns;
    struct scan lists = control_reply_member(client, "attributes");
    for (size_t i = 0; status == MMD_OK && i < rows->attribute_count; i++)
        status = read_column(client, scan_member(lists, columns[i].name), &columns[i], count);
    return status == MMD_OK ? read_payloads(client, count * dim * dtype_bytes((enum dtype)rows->dtype), rows)
                            : status;
}

mmd_status mmd_table_ids(mmd_client *client, const char *table, int64_t from, int64_t *ids, size_t room,
                         size_t *count) {
    if (count == NULL || (ids == NULL && room > 0))
        return FAIL(MMD_INVALID, "wanted places for the ids and their count, got NULL");
    for (*count = 0; *count < room;) {
        char fields[96];
        (void)snprintf(fields, sizeof fields, "{\"binary\":true,\"from\":%" PRId64 ",\"count\":%zu}", from,
                       (size_t)least(room - *count, 1 << 20));
        mmd_status status =
            table_call(client, &(struct table_request){.op = "ids", .table = table, .fields = fields});
        if (status != MMD_OK)
            return status;
        size_t came = least(client->control.table.payload_bytes / sizeof *ids, room - *count);
        memcpy(ids + *count, client->control.table.payload, came * sizeof *ids);
        *count += came;
        uint64_t next = 0;
        if (!scan_count(control_reply_member(client, "next"), &next))
            break;
        from = (int64_t)next;
    }
    return MMD_OK;
}

mmd_status mmd_table_import_begin(mmd_client *client, const char *table, uint64_t *import_id) {
    mmd_status status = table_call(
        client, &(struct table_request){.op = "import", .table = table, .fields = "{\"step\":\"begin\"}"});
    return status == MMD_OK ? read_count(control_reply_member(client, "import"), import_id) : status;
}

mmd_status mmd_table_import_end(mmd_client *client, const char *table, uint64_t import_id,
                                mmd_import_end how) {
    if ((unsigned)how > MMD_IMPORT_REPLACE)
        return FAIL(MMD_INVALID, "how must be an mmd_import_end, got %u", (unsigned)how);
    char fields[96];
    (void)snprintf(fields, sizeof fields, "{\"import\":%" PRIu64 ",\"step\":\"%s\",\"replace\":%s}",
                   import_id, how == MMD_IMPORT_ABORT ? "abort" : "commit",
                   how == MMD_IMPORT_REPLACE ? "true" : "false");
    return table_call(client, &(struct table_request){.op = "import", .table = table, .fields = fields});
}

mmd_status mmd_table_backup(mmd_client *client, const char *table, int *fd) {
    if (fd == NULL)
        return FAIL(MMD_INVALID, "wanted a place for the descriptor, got NULL");
    mmd_status status = table_call(client, &(struct table_request){.op = "backup", .table = table});
    *fd = status == MMD_OK ? client->control.table.fd : -1;
    if (status == MMD_OK)
        client->control.table.has_fd = false;
    return status;
}

static void describe_ids(struct fields *fields, const char *name, const int64_t *ids, size_t count) {
    fields_key(fields, name);
    fields_list(fields, &(mmd_column){.name = name, .type = MMD_INT, .values = ids}, count);
}

static void describe_filter(struct fields *fields, const mmd_search_request *search) {
    if (search->where != NULL) {
        fields_key(fields, "where");
        fields_text(fields, search->where, "where", 0);
        fields_begin_object(fields, "params");
        for (size_t i = 0; i < search->param_count; i++) {
            const mmd_param *param = &search->params[i];
            mmd_column column = {.name = param->name, .type = param->type, .values = param->values};
            fields_key(fields, param->name);
            if (param->is_list)
                fields_list(fields, &column, param->count);
            else
                fields_value(fields, &column, 0);
        }
        fields_end_object(fields);
    }
    if (search->flags & MMD_ONLY)
        describe_ids(fields, "only", search->only, search->only_count);
    if (search->exclude_count > 0)
        describe_ids(fields, "exclude", search->exclude, search->exclude_count);
    if (search->flags & MMD_THRESHOLD) {
        fields_key(fields, "threshold");
        fields_value(fields,
                     &(mmd_column){.name = "threshold", .type = MMD_FLOAT, .values = &search->threshold}, 0);
    }
}

static mmd_status check_search(const mmd_search_request *search) {
    mmd_status status = failure_check_struct(search, sizeof *search, true, "mmd_search_request");
    if (status != MMD_OK)
        return status;
    if (search->table == NULL || search->k == 0 ||
        (search->flags & ~(uint32_t)(MMD_ONLY | MMD_THRESHOLD)) != 0)
        return FAIL(MMD_INVALID, "a search needs a table, a k of 1 or more, and no unknown flag");
    if ((search->only_count > 0 && !(search->flags & MMD_ONLY)) ||
        (search->threshold != 0 && !(search->flags & MMD_THRESHOLD)))
        return FAIL(MMD_INVALID,
                    "only or threshold is set, and would be ignored; add MMD_ONLY or MMD_THRESHOLD to flags");
    return check_array(search->params, search->param_count, "params");
}

/* Submits the search, and if `waits` collects it. */
static mmd_status run_search(mmd_client *client, const mmd_search_request *search, bool waits,
                             int64_t wait_us) {
    mmd_status status = check_search(search);
    if (status != MMD_OK)
        return status;
    struct fields fields = {0};
    if (search->where != NULL || search->flags != 0 || search->exclude_count > 0) {
        fields_open(&fields);
        describe_filter(&fields, search);
        status = fields_close(&fields);
    }
    mmd_request request = {.size = sizeof request,
                           .matrix = search->table,
                           .m = search->m,
                           .k = search->dim,
                           .dtype = search->dtype,
                           .a = search->queries,
                           .c = search->results,
                           .c_bytes = search->m * search->k * (sizeof(int64_t) + sizeof(float)),
                           .top_k = search->k,
                           .timeout_us = search->timeout_us,
                           .tag = search->tag};
    const char *filter = fields.text != NULL ? fields.text : "{}";
    if (status == MMD_OK)
        status =
            waits ? gemm_run(client, &request, filter, NULL, wait_us) : gemm_submit(client, &request, filter);
    free(fields.text);
    return status;
}

mmd_status mmd_search(mmd_client *client, const mmd_search_request *search, int64_t wait_us) {
    return run_search(client, search, true, wait_us);
}

mmd_status mmd_search_submit(mmd_client *client, const mmd_search_request *search) {
    return run_search(client, search, false, 0);
}

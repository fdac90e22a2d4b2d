#include "daemon/table/reads.h"

#include <stdlib.h>

#include "daemon/epilogue/builder.h"

/* What a reply is counted at: a value in JSON, and a byte of text once it is escaped. */
enum { JSON_VALUE_BYTES = 32, JSON_TEXT_BYTES = 6 };

struct answer {
    const struct definition *definition;
    bool binary;
    json_t *found, *vectors, *payloads, *attributes;
    struct builder result; /* if `binary`: every vector, and then the payloads */
    size_t bytes;
    bool out_of_memory;
};

static void append(struct answer *answer, json_t *list, json_t *value) {
    answer->bytes += JSON_VALUE_BYTES + JSON_TEXT_BYTES * table_payload_room(value);
    answer->out_of_memory |= json_array_append_new(list, value) != 0;
}

static json_t *value_to_json(enum attribute_type type, const struct stored_value *value) {
    if (value->is_null)
        return json_null();
    if (type == ATTRIBUTE_STR)
        return json_stringn(value->text, value->text_bytes);
    if (type == ATTRIBUTE_FLOAT)
        return table_float_to_json(value->real);
    return type == ATTRIBUTE_BOOL ? json_boolean(value->integer) : json_integer(value->integer);
}

static json_t *vector_to_json(struct answer *answer, const void *vector) {
    float values[TABLE_DIM_MAX];
    dtype_widen(answer->definition->dtype, vector, values, answer->definition->dim);
    json_t *list = json_array();
    for (uint32_t i = 0; i < answer->definition->dim; i++)
        append(answer, list, json_real(values[i]));
    return list;
}

static void add_row(struct answer *answer, const struct stored_row *row) {
    static char zeros[TABLE_DIM_MAX * sizeof(float)]; /* never written */
    const struct definition *definition = answer->definition;
    bool found = row->id >= 0;
    append(answer, answer->found, json_boolean(found));
    if (answer->binary)
        builder_append(&answer->result,
                       (struct span){found ? row->vector : zeros, definition_vector_bytes(definition)});
    else
        append(answer, answer->vectors, found ? vector_to_json(answer, row->vector) : json_null());
    for (uint32_t i = 0; i < definition->attribute_count; i++)
        append(answer, json_object_get(answer->attributes, definition->attributes[i].name),
               found ? value_to_json(definition->attributes[i].type, &row->values[i]) : json_null());
}

static void add_payload(struct answer *answer, struct row_payload payload) {
    if (payload.start == NULL) {
        append(answer, answer->payloads, json_null());
    } else if (answer->binary) {
        append(answer, answer->payloads, json_integer((json_int_t)payload.bytes));
        builder_append(&answer->result, (struct span){payload.start, payload.bytes});
    } else {
        append(answer, answer->payloads, table_payload_to_json(payload.start, payload.bytes));
    }
}

static bool check_size(const struct answer *answer, struct error *error) {
    if (answer->out_of_memory || answer->result.failed)
        return table_out_of_memory(error);
    return answer->bytes + answer->result.bytes <= TABLE_GET_BYTES_MAX ||
           error_set(error, STATUS_TOO_LARGE, "the rows take over %d MiB; get fewer at a time",
                     TABLE_GET_BYTES_MAX >> 20);
}

static bool read_rows(struct database *database, const struct id_list *ids, struct answer *answer,
                      struct error *error) {
    bool ok = database_begin(database, error);
    for (size_t i = 0; ok && i < ids->count; i++) {
        struct stored_row row;
        if ((ok = database_find(database, ids->ids[i], &row, error)))
            add_row(answer, &row);
        ok = ok && check_size(answer, error);
    }
    for (size_t i = 0; ok && i < ids->count; i++) {
        struct row_payload payload;
        if ((ok = database_payload(database, ids->ids[i], &payload, error)))
            add_payload(answer, payload);
        ok = ok && check_size(answer, error);
    }
    database_rollback(database);
    return ok;
}

void reads_get(struct table_work *work) {
    struct table_job *job = CONTAINER_OF(work, struct table_job, work);
    const struct definition *definition = &job->table->copy.definition;
    struct answer answer = {definition, .found = json_array(), .vectors = json_array(),
                            .payloads = json_array(), .attributes = json_object()};
    for (uint32_t i = 0; i < definition->attribute_count; i++)
        answer.out_of_memory |=
            json_object_set_new(answer.attributes, definition->attributes[i].name, json_array()) != 0;
    struct id_list ids = {0};
    bool ok = arguments_flag(job->request.arguments, "binary", &answer.binary, &job->error) &&
              id_list_decode(job->request, -1, &ids, &job->error) &&
              read_rows(job->table->reader_database, &ids, &answer, &job->error);
    free(ids.ids);
    job->result = answer.result.string;
    job->result_bytes = answer.result.bytes;
    json_t *described = definition_to_json(definition);
    json_t *reply =
        json_pack("{sisssOsososO*so}", "dim", (int)definition->dim, "dtype", dtype_name(definition->dtype),
                  "types", json_object_get(described, "attributes"), "found", answer.found, "attributes",
                  answer.attributes, "vectors", answer.binary ? NULL : answer.vectors,
                  answer.binary ? "payload_sizes" : "payloads", answer.payloads);
    json_decref(described);
    json_decref(answer.vectors);
    table_job_end(job, ok, reply);
}

static json_t *ids_to_json(const struct id_list *ids) {
    json_t *list = json_array();
    for (size_t i = 0; i < ids->count; i++) {
        if (json_array_append_new(list, json_integer(ids->ids[i])) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

void reads_ids(struct table_work *work) {
    struct table_job *job = CONTAINER_OF(work, struct table_job, work);
    const json_t *arguments = job->request.arguments;
    bool binary = false;
    bool ok = arguments_flag(arguments, "binary", &binary, &job->error);
    int64_t from = 0, most = binary ? TABLE_IDS_MAX : TABLE_IDS_MAX / 16;
    struct id_list ids = {0};
    ok = ok && arguments_integer(arguments, "from", 0, INT64_MAX, &from, &job->error) &&
         arguments_integer(arguments, "count", 1, most, &most, &job->error) &&
         database_ids(job->table->reader_database, from, most + 1, &ids, &job->error);
    database_rollback(job->table->reader_database);
    json_t *next = ok && ids.count > (size_t)most ? json_integer(ids.ids[--ids.count]) : json_null();
    json_t *reply = binary ? json_pack("{so}", "next", next)
                           : json_pack("{soso}", "next", next, "ids", ids_to_json(&ids));
    job->result = (char *)ids.ids;
    job->result_bytes = binary ? ids.count * sizeof *ids.ids : 0;
    table_job_end(job, ok, reply);
}

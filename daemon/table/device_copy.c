#include "daemon/table/device_copy.h"

#include <inttypes.h>
#include <stdlib.h>

#include "proto/arithmetic.h"

enum { PART_BYTES = 4 << 20, QUEUED_BYTES_MAX = 16 << 20 };

/* One request to the engine, followed by its arrays. A part either sets rows or removes them, since a slot
 * that is emptied may be filled again at once. */
struct write_part {
    struct request request;
    struct table_write write;
    struct device_copy *copy;
    size_t bytes;
    uint32_t capacity;
    bool removes;
    int64_t *keys;
    uint64_t *present;
    uint32_t *slots;
    char *vectors;
    int64_t ids[];
};

bool device_copy_open(struct device_copy *copy, struct table_device *device, const char *name,
                      const struct definition *definition, struct error *error) {
    copy->device = device;
    copy->definition = *definition;
    pthread_mutex_init(&copy->dictionary.lock, NULL);
    pthread_mutex_init(&copy->lock, NULL);
    pthread_cond_init(&copy->part_done, NULL);
    for (uint32_t i = 0; i < definition->attribute_count; i++)
        copy->string_count += definition->attributes[i].type == ATTRIBUTE_STR;

    struct matrix *matrix = &copy->matrix;
    (void)snprintf(matrix->name, sizeof matrix->name, "%s", name);
    matrix->k = definition->dim;
    matrix->dtype = definition->dtype;
    matrix->references = 1;
    if ((matrix->model = calloc(1, sizeof *matrix->model)) == NULL)
        return table_out_of_memory(error);
    matrix->model->references = 1;

    struct backend_table_spec spec = {.dim = definition->dim,
                                      .dtype = definition->dtype,
                                      .metric = definition->metric,
                                      .attribute_count = definition->attribute_count};
    struct backend_table *table = NULL;
    pthread_mutex_lock(&device->lock);
    bool created = device->backend->tables->create(device->backend, &spec, &table, error);
    pthread_mutex_unlock(&device->lock);
    matrix->table = created ? table : NULL;
    return created;
}

void device_copy_close(struct device_copy *copy) {
    struct table_device *device = copy->device;
    if (device == NULL)
        return;
    device_copy_wait(copy);
    pthread_mutex_lock(&device->lock);
    if (copy->matrix.table != NULL)
        device->backend->tables->destroy(device->backend, copy->matrix.table);
    pthread_mutex_unlock(&device->lock);
    free(copy->matrix.model);
    free(copy->part);
    free(copy->replaced.ids);
    free(copy->strings);
    slots_free(&copy->slots);
    dictionary_clear(&copy->dictionary);
    pthread_mutex_destroy(&copy->dictionary.lock);
    pthread_mutex_destroy(&copy->lock);
    pthread_cond_destroy(&copy->part_done);
}

bool device_copy_reserve(struct device_copy *copy, uint64_t rows, struct error *error) {
    if (rows <= copy->reserved_rows)
        return true;
    if (rows > TABLE_SLOTS_MAX)
        return error_set(error, STATUS_TOO_LARGE, "a table may have %d rows", TABLE_SLOTS_MAX);
    struct table_device *device = copy->device;
    bool room_may_come = device->dropped_count > 0;
    pthread_mutex_lock(&device->lock);
    bool reserved =
        device->backend->tables->reserve(device->backend, copy->matrix.table, (uint32_t)rows, error);
    pthread_mutex_unlock(&device->lock);
    if (!reserved && error->status == STATUS_DEVICE_FAILED) {
        engine_fail(device->engine, error);
        return false;
    }
    if (!reserved) {
        error->status = room_may_come ? STATUS_OVERLOADED : STATUS_TOO_LARGE;
        return error_prefix(error, "the device has no room for %" PRIu64 " rows: ", rows);
    }
    if (!slots_reserve(&copy->slots, (uint32_t)rows))
        return table_out_of_memory(error);
    if (copy->string_capacity < copy->slots.capacity) {
        size_t bytes = (size_t)copy->slots.capacity * copy->string_count * sizeof *copy->strings;
        int64_t *strings = realloc(copy->strings, bytes + 1);
        if (strings == NULL)
            return table_out_of_memory(error);
        copy->strings = strings;
        copy->string_capacity = copy->slots.capacity;
    }
    copy->reserved_rows = (uint32_t)rows;
    return true;
}

static void wait_for_room(struct device_copy *copy, size_t most_bytes, size_t added_bytes) {
    pthread_mutex_lock(&copy->lock);
    while (copy->queued_bytes > most_bytes)
        pthread_cond_wait(&copy->part_done, &copy->lock);
    copy->queued_bytes += added_bytes;
    pthread_mutex_unlock(&copy->lock);
}

void device_copy_wait(struct device_copy *copy) {
    wait_for_room(copy, 0, 0);
}

/* A write fails only with the device, and then so does every search. */
static void on_part_done(struct request *request) {
    struct write_part *part = CONTAINER_OF(request, struct write_part, request);
    struct device_copy *copy = part->copy;
    size_t bytes = part->bytes;
    free(part);
    pthread_mutex_lock(&copy->lock);
    copy->queued_bytes -= bytes;
    pthread_cond_signal(&copy->part_done);
    pthread_mutex_unlock(&copy->lock);
}

static void send_part(struct device_copy *copy, bool continues) {
    struct write_part *part = copy->part;
    if (part == NULL)
        return;
    copy->part = NULL;
    part->request = (struct request){.matrix = &copy->matrix,
                                     .rows = 1,
                                     .write = &part->write,
                                     .write_continues = continues,
                                     .done = on_part_done};
    wait_for_room(copy, QUEUED_BYTES_MAX, part->bytes);
    engine_submit_internal(copy->device->engine, &part->request);
    /* Only now may these keys go to other strings: a search that gets one runs after the part. */
    while (copy->replaced.count > 0)
        dictionary_release(&copy->dictionary, copy->replaced.ids[--copy->replaced.count]);
}

void device_copy_publish(struct device_copy *copy) {
    send_part(copy, false);
}

/* A part of the right kind with room for a row, or NULL. */
static struct write_part *part_for(struct device_copy *copy, bool removes, size_t expected) {
    struct write_part *part = copy->part;
    if (part != NULL && part->removes == removes && part->write.rows < part->capacity)
        return part;
    size_t attributes = removes ? 0 : copy->definition.attribute_count;
    size_t row_bytes = (2 + attributes) * sizeof(int64_t) + sizeof(uint32_t) +
                       (removes ? 0 : definition_vector_bytes(&copy->definition));
    size_t rows = least(expected, PART_BYTES / row_bytes), bytes = sizeof *part + rows * row_bytes;
    if ((part = malloc(bytes)) == NULL)
        return NULL;
    *part = (struct write_part){.copy = copy, .bytes = bytes, .capacity = (uint32_t)rows, .removes = removes};
    part->keys = part->ids + rows;
    part->present = (uint64_t *)part->keys + rows * attributes;
    part->slots = (uint32_t *)(part->present + rows);
    part->vectors = (char *)(part->slots + rows);
    part->write = (struct table_write){.table = copy->matrix.table,
                                       .slots = part->slots,
                                       .ids = part->ids,
                                       .vectors = removes ? NULL : part->vectors,
                                       .attributes = attributes > 0 ? part->keys : NULL,
                                       .present = attributes > 0 ? part->present : NULL};
    send_part(copy, true);
    return copy->part = part;
}

static bool replace_string(struct device_copy *copy, int64_t *held, int64_t key, struct error *error) {
    bool noted = *held == 0 || id_list_append(&copy->replaced, held, 1, error);
    *held = key;
    return noted;
}

bool device_copy_set(struct device_copy *copy, const struct stored_row *row, size_t expected,
                     struct error *error) {
    const struct definition *definition = &copy->definition;
    struct write_part *part = part_for(copy, false, expected);
    if (part == NULL)
        return table_out_of_memory(error);
    uint32_t used = copy->slots.used, slot = slots_assign(&copy->slots, row->id);
    int64_t *held = copy->strings + (size_t)slot * copy->string_count;
    if (slot == used)
        memset(held, 0, copy->string_count * sizeof *held);

    size_t at = part->write.rows++, bytes = definition_vector_bytes(definition);
    part->slots[at] = slot;
    part->ids[at] = row->id;
    part->present[at] = 0;
    memcpy(part->vectors + at * bytes, row->vector, bytes);
    for (uint32_t i = 0; i < definition->attribute_count; i++) {
        const struct stored_value *value = &row->values[i];
        enum attribute_type type = definition->attributes[i].type;
        int64_t key = type == ATTRIBUTE_FLOAT ? filter_float_key(value->real) : value->integer;
        if (type == ATTRIBUTE_STR) {
            key = value->is_null ? 0 : dictionary_hold(&copy->dictionary, value->text, value->text_bytes);
            if (key == 0 && !value->is_null)
                return table_out_of_memory(error);
            if (!replace_string(copy, held++, key, error))
                return false;
        }
        part->keys[at * definition->attribute_count + i] = key;
        part->present[at] |= (uint64_t)!value->is_null << i;
    }
    return true;
}

bool device_copy_remove(struct device_copy *copy, int64_t id, size_t expected, struct error *error) {
    uint32_t slot = slots_remove(&copy->slots, id);
    if (slot == SLOT_NONE)
        return true;
    struct write_part *part = part_for(copy, true, expected);
    if (part == NULL)
        return table_out_of_memory(error);
    part->slots[part->write.rows] = slot;
    part->ids[part->write.rows++] = -1;
    bool ok = true;
    for (size_t i = 0; ok && i < copy->string_count; i++)
        ok = replace_string(copy, &copy->strings[(size_t)slot * copy->string_count + i], 0, error);
    return ok;
}

/* From the top down, so that the lowest slots are filled first afterwards. */
bool device_copy_clear(struct device_copy *copy, struct error *error) {
    for (uint32_t left = copy->slots.used; left > 0; left--) {
        int64_t id = copy->slots.ids[left - 1];
        if (id >= 0 && !device_copy_remove(copy, id, left, error))
            return false;
    }
    return true;
}

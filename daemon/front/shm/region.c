#include "daemon/front/shm/region.h"

#include <inttypes.h>

void region_table_add(struct region_table *table, struct region *region) {
    do
        region->id = ++table->last_id;
    while (atomic_load(&table->slots[region->id % REGION_TABLE_SLOTS]) != NULL);
    atomic_store(&table->slots[region->id % REGION_TABLE_SLOTS], region);
}

void region_table_remove(struct region_table *table, const struct region *region) {
    atomic_store(&table->slots[region->id % REGION_TABLE_SLOTS], NULL);
}

struct region *region_find(const struct region_table *table, const void *owner, const char *field,
                           uint64_t id, struct error *error) {
    /* Acquire: the region's fixed fields were written before it entered the table. */
    struct region *region =
        atomic_load_explicit(&table->slots[id % REGION_TABLE_SLOTS], memory_order_acquire);
    if (region != NULL && region->id == id && region->owner == owner)
        return region;
    error_set(error, STATUS_BAD_REQUEST,
              "%s: this connection has no region %" PRIu64 "; use an id from its own alloc, not yet freed",
              field, id);
    return NULL;
}

struct region *region_locate(const struct region_table *table, const void *owner, const char *field,
                             const struct frame_range *range, uint64_t bytes, struct error *error) {
    struct region *region = region_find(table, owner, field, range->region, error);
    if (region == NULL)
        return NULL;
    if (range->offset % REGION_ALIGNMENT != 0)
        error_set(error, STATUS_BAD_REQUEST, "%s: the offset must be a multiple of %d, got %" PRIu64, field,
                  REGION_ALIGNMENT, range->offset);
    else if (bytes > range->size)
        error_set(error, STATUS_BAD_REQUEST,
                  "%s: the tensor takes %" PRIu64 " bytes, and was given room for %" PRIu64, field, bytes,
                  range->size);
    else if (range->offset > region->size || bytes > region->size - range->offset)
        error_set(error, STATUS_BAD_REQUEST,
                  "%s: %" PRIu64 " bytes at offset %" PRIu64 " lie outside region %" PRIu64
                  ", which has %" PRIu64 " bytes",
                  field, bytes, range->offset, region->id, region->size);
    else
        return region;
    return NULL;
}

static struct row_store rows_at(const struct region *region, uint64_t offset) {
    return (struct row_store){.start = {.buffer = &region->buffer, .offset = offset}};
}

bool region_place(const struct region_table *table, const void *owner, const struct frame_range *in,
                  const struct frame_range *out, struct request *request, struct region *regions[2],
                  struct error *error) {
    uint64_t in_bytes = request->rows * request->a_row_bytes;
    uint64_t value_bytes = request->rows * request->c_row_bytes;
    uint64_t out_bytes = value_bytes + request->rows * request->indices_row_bytes;

    regions[0] = regions[1] = NULL;
    if (in != NULL) {
        regions[0] = region_locate(table, owner, "in", in, in_bytes, error);
        if (regions[0] == NULL)
            return false;
        request->a = rows_at(regions[0], in->offset);
    }
    if (out != NULL) {
        regions[1] = region_locate(table, owner, "out", out, out_bytes, error);
        if (regions[1] == NULL)
            return false;
        request->c = rows_at(regions[1], out->offset);
        request->indices = rows_at(regions[1], out->offset + value_bytes);
    }
    if (in != NULL && out != NULL && regions[0] == regions[1] && in->offset < out->offset + out_bytes &&
        out->offset < in->offset + in_bytes)
        return error_set(error, STATUS_BAD_REQUEST,
                         "in (%" PRIu64 " bytes at %" PRIu64 ") and out (%" PRIu64 " bytes at %" PRIu64
                         ") overlap; give the result a place of its own",
                         in_bytes, in->offset, out_bytes, out->offset);
    return true;
}

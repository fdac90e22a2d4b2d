#include "daemon/table/slots.h"

#include <stdlib.h>
#include <xxhash.h>

static uint32_t home_of(const struct slots *slots, int64_t id) {
    return (uint32_t)XXH3_64bits(&id, sizeof id) & slots->mask;
}

/* The id's bucket, or the empty one where it would go. */
static uint32_t bucket_of(const struct slots *slots, int64_t id) {
    uint32_t at = home_of(slots, id);
    while (slots->buckets[at] != 0 && slots->ids[slots->buckets[at] - 1] != id)
        at = (at + 1) & slots->mask;
    return at;
}

bool slots_reserve(struct slots *slots, uint32_t rows) {
    if (rows <= slots->capacity)
        return true;
    uint32_t capacity = 64;
    while (capacity < rows)
        capacity *= 2;
    int64_t *ids = realloc(slots->ids, capacity * sizeof *ids);
    if (ids == NULL)
        return false;
    slots->ids = ids;
    uint32_t *buckets = calloc(2 * (size_t)capacity, sizeof *buckets);
    if (buckets == NULL)
        return false;
    free(slots->buckets);
    slots->buckets = buckets;
    slots->capacity = capacity;
    slots->mask = 2 * capacity - 1;
    for (uint32_t slot = 0; slot < slots->used; slot++) {
        if (ids[slot] >= 0)
            buckets[bucket_of(slots, ids[slot])] = slot + 1;
    }
    return true;
}

void slots_free(struct slots *slots) {
    free(slots->ids);
    free(slots->buckets);
    *slots = (struct slots){0};
}

uint32_t slots_assign(struct slots *slots, int64_t id) {
    uint32_t *bucket = &slots->buckets[bucket_of(slots, id)];
    if (*bucket == 0 && slots->emptied != 0) {
        *bucket = slots->emptied;
        slots->emptied = (uint32_t)(-1 - slots->ids[*bucket - 1]);
    } else if (*bucket == 0) {
        *bucket = ++slots->used;
    }
    slots->ids[*bucket - 1] = id;
    return *bucket - 1;
}

uint32_t slots_remove(struct slots *slots, int64_t id) {
    uint32_t hole = slots->capacity > 0 ? bucket_of(slots, id) : 0;
    if (slots->capacity == 0 || slots->buckets[hole] == 0)
        return SLOT_NONE;
    uint32_t slot = slots->buckets[hole] - 1;
    /* Later entries move back into the hole, unless that would put them before their home. */
    for (uint32_t at = (hole + 1) & slots->mask; slots->buckets[at] != 0; at = (at + 1) & slots->mask) {
        uint32_t home = home_of(slots, slots->ids[slots->buckets[at] - 1]);
        if (((at - home) & slots->mask) >= ((at - hole) & slots->mask)) {
            slots->buckets[hole] = slots->buckets[at];
            hole = at;
        }
    }
    slots->buckets[hole] = 0;
    slots->ids[slot] = -1 - (int64_t)slots->emptied;
    slots->emptied = slot + 1;
    return slot;
}

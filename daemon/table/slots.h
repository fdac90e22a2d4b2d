/* Which slot of the device's copy holds which id. One thread at a time. */
#ifndef DAEMON_TABLE_SLOTS_H
#define DAEMON_TABLE_SLOTS_H

#include <stdbool.h>
#include <stdint.h>

#include "proto/attributes.h"

#define SLOT_NONE UINT32_MAX

/* Starts zeroed. */
struct slots {
    int64_t *ids;      /* for each slot; an emptied one has -1 less the value of `emptied` before it */
    uint32_t *buckets; /* a hash table with linear probing, of slots plus one */
    uint32_t capacity, mask;
    uint32_t used;    /* slots from here on were never written */
    uint32_t emptied; /* the last slot to be emptied, plus one; 0 for none */
};

/* Makes room for this many rows. False if memory ran out, which changes nothing. */
MUST_CHECK bool slots_reserve(struct slots *slots, uint32_t rows);
void slots_free(struct slots *slots);

/* The id's slot, which for a new id is an emptied one if there is any. */
uint32_t slots_assign(struct slots *slots, int64_t id);
/* The slot that the id had, or SLOT_NONE. */
uint32_t slots_remove(struct slots *slots, int64_t id);

#endif

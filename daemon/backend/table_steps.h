/* How both backends cut work on a table into slices. Engine thread. */
#ifndef DAEMON_BACKEND_TABLE_STEPS_H
#define DAEMON_BACKEND_TABLE_STEPS_H

#include "daemon/backend/table.h"
#include "proto/arithmetic.h"

/* A write stores its rows. Once an eighth of the table has changed, it goes on to look for a new centre for
 * the screen, and to round every row again; those last steps do nothing if the centre has stayed. */
enum write_stage { WRITE_STORE, WRITE_FIND_CENTRE, WRITE_ROUND_AGAIN };

struct write_step {
    enum write_stage stage;
    uint32_t first, count; /* the write's rows when storing, and otherwise the table's slots */
    bool is_last;
};

struct write_progress {
    struct write_step next;
    uint32_t slots;   /* one more than the highest that was ever written */
    uint64_t changes; /* since the last look for a centre */
};

static inline struct write_step write_next_step(struct write_progress *progress,
                                                const struct table_write *write, bool screened,
                                                uint32_t stored_max, uint32_t rounded_max) {
    struct write_step step = progress->next;
    progress->next.stage = WRITE_ROUND_AGAIN;
    if (step.stage == WRITE_FIND_CENTRE) {
        step.count = progress->slots;
        return step;
    }
    bool stores = step.stage == WRITE_STORE;
    uint32_t left = (stores ? write->rows : progress->slots) - step.first;
    step.count = (uint32_t)least(left, stores ? stored_max : rounded_max);
    for (uint32_t i = step.first; stores && i < step.first + step.count; i++) {
        if (write->slots[i] >= progress->slots)
            progress->slots = write->slots[i] + 1;
        progress->changes += write->vectors != NULL || write->ids[i] < 0;
    }
    if (step.count < left) {
        progress->next = (struct write_step){.stage = step.stage, .first = step.first + step.count};
    } else if (stores && screened && progress->changes >= 64 + progress->slots / 8) {
        progress->next = (struct write_step){.stage = WRITE_FIND_CENTRE};
        progress->changes = 0;
    } else {
        progress->next = (struct write_step){.stage = WRITE_STORE};
        step.is_last = true;
    }
    return step;
}

/* A search takes a table's `parts` in the order i × stride % parts. What it has seen is then always spread
 * over the whole table, and sets a fair bar for the rest even if the rows were written in sorted order. */
static inline uint32_t search_stride(uint32_t parts) {
    for (uint32_t stride = (uint32_t)(parts * 0.618) + 1;; stride++) {
        uint32_t divisor = stride;
        for (uint32_t other = parts; other != 0;) {
            uint32_t remainder = divisor % other;
            divisor = other;
            other = remainder;
        }
        if (divisor == 1)
            return stride;
    }
}

/* The number of `filter` among the first `*count` of `distinct`, to which it is added if it is new. */
static inline uint32_t search_filter_number(const struct search_filter **distinct, uint32_t *count,
                                            const struct search_filter *filter) {
    for (uint32_t i = *count; i-- > 0;)
        if (distinct[i] == filter)
            return i;
    distinct[*count] = filter;
    return (*count)++;
}

/* Makes `row` the segment's bad row, unless an earlier one is. */
static inline void search_note_bad_row(struct search_segment *segment, uint32_t row) {
    if (segment->bad_row < 0 || row < (uint32_t)segment->bad_row)
        segment->bad_row = (int32_t)row;
}

#endif

/* A table's rows in host memory, and the work of writing them. Threads are as in table.h; any thread may do
 * an item of a job. */
#ifndef DAEMON_BACKEND_CPU_TABLE_ROWS_H
#define DAEMON_BACKEND_CPU_TABLE_ROWS_H

#include <stdatomic.h>

#include "daemon/backend/table_steps.h"
#include "kernels/cpu/screen.h"
#include "kernels/table_layout.h"

struct backend_table {
    struct table_layout layout;
    bool screened;
    size_t copy_bytes; /* of one piece */
    _Atomic uint32_t piece_count;
    struct write_progress progress; /* as far as slices have been submitted */
    bool has_drifted;               /* at the last look for a centre */
    float mean[TABLE_DIM_MAX], centre[TABLE_DIM_MAX];
    struct table_piece pieces[TABLE_PIECES_MAX];
};

MUST_CHECK bool cpu_table_create(const struct backend_table_spec *spec, struct backend_table **table,
                                 struct error *error);
MUST_CHECK bool cpu_table_reserve(struct backend_table *table, uint32_t slots, uint64_t room_bytes,
                                  struct error *error);
void cpu_table_destroy(struct backend_table *table);
uint64_t cpu_table_bytes(const struct backend_table *table);

static inline struct screen_block *cpu_table_block(const struct backend_table *table, uint32_t slot) {
    uint32_t index = slot & ((1U << table->layout.piece_shift) - 1);
    return (struct screen_block *)(table->pieces[slot >> table->layout.piece_shift].copy +
                                   index / SCREEN_ROWS * screen_block_bytes(table->layout.pitch));
}

/* One slice of a write. */
struct cpu_write {
    struct table_write write;
    struct write_step step;
};

struct cpu_write cpu_write_next(const struct table_write *write, uint32_t threads);
/* Does the part that one thread must, and returns how many items remain for `cpu_write_item`. */
uint32_t cpu_write_begin(const struct cpu_write *slice);
void cpu_write_item(void *context, uint32_t item, uint32_t thread);

#endif

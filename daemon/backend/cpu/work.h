/* The work of one slice on the CPU, as stages that follow each other. A stage's items are independent, and
 * any thread may do any of them; everything else here is for the engine thread. */
#ifndef DAEMON_BACKEND_CPU_WORK_H
#define DAEMON_BACKEND_CPU_WORK_H

#include "daemon/backend/backend.h"
#include "kernels/cpu/accumulate.h"
#include "kernels/cpu/fold.h"

enum {
    CPU_PASS_ROWS = 256,
    CPU_PASS_VALUES = 576 * 1024, /* of A, widened */
    CPU_SCORES = 256 * 1024,      /* of one slice's top_k and reduce rows */
};

struct backend_matrix {
    struct backend_matrix_spec spec; /* its vectors follow the strips in the same mapping */
    char *strips;
    size_t mapped_bytes;
};

struct cpu_row {
    const struct segment *segment;
    const char *a;
    char *c;
    int32_t *indices;
    uint64_t *heap;
    uint32_t scores_row; /* its number among the rows with top_k or reduce */
    int shift;           /* see row_shift */
    struct fold fold;
};

/* What a pass carries from one slice to the next. */
struct cpu_pass {
    _Alignas(64) float a[CPU_PASS_VALUES];
    uint64_t heaps[BACKEND_PASS_RESULTS];
    struct cpu_row rows[CPU_PASS_ROWS];
};

struct cpu_tile {
    _Alignas(64) float sums[CPU_PASS_ROWS * STRIP_COLUMNS];
};

/* All the scratch there is, whatever M and N. Pages are touched only as far as they are needed. */
struct cpu_work {
    struct cpu_pass passes[BACKEND_PASSES];
    float scores[CPU_SCORES];
    const struct accumulator *accumulator;
    uint32_t threads;
    struct slice slice;       /* the one being worked on */
    uint32_t units, per_item; /* the rows or strips of the current stage, and how many make an item */
    struct cpu_tile tiles[];  /* one for each thread */
};

/* Gather widens A, multiply finishes the dense rows, and summarise does top_k and reduce. */
enum cpu_stage { CPU_GATHER, CPU_MULTIPLY, CPU_SUMMARISE, CPU_STAGES };

struct cpu_job {
    void (*run)(void *work, uint32_t item, uint32_t thread);
    uint32_t items; /* 0 if the slice skips the stage */
};

uint32_t cpu_work_pass_rows(const struct backend_matrix *matrix, uint64_t waiting_rows);
uint32_t cpu_work_slice_columns(const struct cpu_work *work, const struct slice *slice);

void cpu_work_begin(struct cpu_work *work, const struct slice *slice);
struct cpu_job cpu_work_stage(struct cpu_work *work, enum cpu_stage stage);

#endif

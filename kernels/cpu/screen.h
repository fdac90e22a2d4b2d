/* The screen on the CPU: rounding vectors to int8, and bounding the merits of many rows at once. Any thread.
 */
#ifndef KERNELS_CPU_SCREEN_H
#define KERNELS_CPU_SCREEN_H

#include <stddef.h>

#include "kernels/cpu/score.h"
#include "kernels/screen.h"

enum { SCREEN_ROWS = 64, SCREEN_QUERIES = 6 };

/* The copy of SCREEN_ROWS consecutive slots. Four values of each row lie together, which is what one lane of
 * a vector instruction multiplies. They are stored plus 128, because x86 wants one operand unsigned. */
struct screen_block {
    float step[SCREEN_ROWS], along[SCREEN_ROWS], error[SCREEN_ROWS], length[SCREEN_ROWS];
    uint8_t values[][SCREEN_ROWS][4];
};

static inline size_t screen_block_bytes(uint32_t pitch) {
    return sizeof(struct screen_block) + (size_t)pitch * SCREEN_ROWS;
}

struct screen_probe {
    struct screen_query bound;
    int32_t total; /* of its values */
    int8_t *values;
};

/* Both use up `vector`, which like `centre` is `pitch` long. A cosine's row comes times its factor. */
void screen_round_row(enum metric metric, float *vector, const float *centre, uint32_t pitch,
                      struct screen_block *block, uint32_t row);
void screen_round_query(enum metric metric, float *vector, const float *centre, uint32_t pitch,
                        struct screen_probe *probe);

/* One instruction set's kernels for a search. */
struct search_kernels {
    score_sum_fn *sum;
    /* The products of the block's rows with `count` queries, at most SCREEN_QUERIES. */
    void (*multiply)(const struct screen_block *, uint32_t pitch, const struct screen_probe *const *probes,
                     uint32_t count, int32_t products[][SCREEN_ROWS]);
    /* Sets the most that each row's merit can be, and returns a bit for each where that reaches `bar`. */
    uint64_t (*bound)(const struct screen_block *, const struct screen_query *, const int32_t *products,
                      float bar, float *uppers);
    /* A bit for each of SCREEN_ROWS keys that lies from `low` to `high`. */
    uint64_t (*within)(const int64_t *keys, int64_t low, int64_t high);
};

/* For the name of an accumulator that this processor can run. */
const struct search_kernels *search_kernels_find(const char *isa);

#endif

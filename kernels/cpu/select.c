/* An entry is one integer that orders as the ranking does: the value's rank, the complement of its column,
 * and a last bit that remembers a negative zero. The heap keeps its worst entry at the root. */
#include "kernels/cpu/select.h"

#include <math.h>
#include <string.h>

#define SIGN 0x80000000U

static uint64_t entry_of(float value, uint32_t column) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t rank = bits > SIGN ? ~bits : bits | SIGN;
    return (uint64_t)(isnan(value) ? 0 : rank) << 32 | ~column << 1 | (bits == SIGN);
}

/* Rank 0 comes back as all ones: a NaN, and without its sign the canonical one. */
static float value_of(uint64_t entry) {
    uint32_t rank = (uint32_t)(entry >> 32);
    uint32_t bits = rank & SIGN ? rank ^ SIGN : ~rank;
    if (rank == 0 || (entry & 1))
        bits ^= SIGN;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void replace_root(uint64_t *heap, uint32_t size, uint64_t entry) {
    uint32_t at = 0;
    for (uint32_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (entry <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

void select_add(uint64_t *heap, uint32_t k, const float *values, uint32_t first_column, uint32_t count) {
    if (first_column == 0)
        memset(heap, 0, k * sizeof *heap); /* worse than any real entry */
    float worst = value_of(heap[0]);
    for (uint32_t i = 0; i < count; i++) {
        if (values[i] <= worst)
            continue;
        uint64_t entry = entry_of(values[i], first_column + i);
        if (entry > heap[0]) {
            replace_root(heap, k, entry);
            worst = value_of(heap[0]);
        }
    }
}

void select_finish(uint64_t *heap, uint32_t k, float *values, int32_t *indices) {
    while (k-- > 0) {
        values[k] = value_of(heap[0]);
        indices[k] = (int32_t)(~(uint32_t)heap[0] >> 1);
        replace_root(heap, k, heap[k]);
    }
}

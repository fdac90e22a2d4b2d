/* The path for any processor, in loops that a compiler can vectorise. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/accumulate.h"

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void add_f16(const struct strip_block *block, const float *a, const uint16_t *packed) {
    /* Moved into f32's fields, a finite f16 is too small by the difference of the exponent biases. */
    float b[STRIP_COLUMNS];
    for (size_t i = 0; i < STRIP_COLUMNS; i++)
        b[i] = float_of((packed[i] & 0x8000U) << 16 | (packed[i] & 0x7fffU) << 13) * 0x1p112F;
    /* The product of two f16 values is exact in fp32, so this is a fused multiply-add without needing one. */
    for (size_t row = 0; row < block->rows; row++) {
        float value = a[row * block->a_pitch];
        float *sums = block->sums + row * STRIP_COLUMNS;
        for (size_t i = 0; i < STRIP_COLUMNS; i++)
            sums[i] += value * b[i];
    }
}

static void add_bf16(const struct strip_block *block, const float *a, const uint16_t *packed) {
    for (size_t row = 0; row < block->rows; row++) {
        float value = a[row * block->a_pitch];
        float *sums = block->sums + row * STRIP_COLUMNS;
        for (size_t i = 0; i < STRIP_COLUMNS; i++)
            sums[i] = fmaf(value, float_of((uint32_t)packed[i] << 16), sums[i]);
    }
}

static void add_f32_chain(const struct strip_block *block) {
    const float *b = (const float *)block->b;
    for (size_t row = 0; row < block->rows; row++) {
        float chain[STRIP_COLUMNS] = {0};
        for (size_t k = 0; k < block->depth; k++) {
            for (size_t i = 0; i < STRIP_COLUMNS; i++)
                chain[i] = fmaf(block->a[row * block->a_pitch + k], b[k * STRIP_COLUMNS + i], chain[i]);
        }
        for (size_t i = 0; i < STRIP_COLUMNS; i++)
            block->sums[row * STRIP_COLUMNS + i] += chain[i];
    }
}

static void add(const struct strip_block *block) {
    if (block->type == VALUES_F32) {
        add_f32_chain(block);
        return;
    }
    const uint16_t *b = (const uint16_t *)block->b;
    for (size_t k = 0; k < block->depth; k++)
        (block->type == VALUES_BF16 ? add_bf16 : add_f16)(block, block->a + k, b + k * STRIP_COLUMNS);
}

static bool available(void) {
    return true;
}

const struct accumulator accumulator_portable = {"portable", available, add, 12};

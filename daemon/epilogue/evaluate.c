/* Each step runs over a whole block of columns before the next begins, so that choosing the operation costs
 * little and its loop is one that the compiler vectorises. */
#include "daemon/epilogue/evaluate.h"

#include <stdalign.h>
#include <string.h>

#include "daemon/epilogue/lane_math.h"
#include "proto/arithmetic.h"

enum { LANES = 16, BLOCK_COLUMNS = 128 };

/* An inner loop of fixed length is what GCC vectorises at -O2. */
#define EACH(value)                                                                                          \
    for (size_t group = 0; group < groups; group++) {                                                        \
        for (size_t lane = 0; lane < LANES; lane++) {                                                        \
            const size_t i = group * LANES + lane;                                                           \
            to[i] = (value);                                                                                 \
        }                                                                                                    \
    }                                                                                                        \
    return

LANE_INLINE void compute(enum operation operation, size_t groups, float *restrict to, const float *restrict a,
                         const float *restrict b, const float *restrict c) {
    switch (operation) {
    case OP_NEGATE: EACH(-a[i]);
    case OP_ABS: EACH(fabsf(a[i]));
    case OP_FLOOR: EACH(floorf(a[i]));
    case OP_SQRT: EACH(sqrtf(a[i]));
    case OP_EXP: EACH(lane_exp(a[i]));
    case OP_LOG: EACH(lane_log(a[i]));
    case OP_TANH: EACH(lane_tanh(a[i]));
    case OP_ERF: EACH(lane_erf(a[i]));
    case OP_ERFC: EACH(lane_erfc(a[i]));
    case OP_ADD: EACH(a[i] + b[i]);
    case OP_SUBTRACT: EACH(a[i] - b[i]);
    case OP_MULTIPLY: EACH(a[i] * b[i]);
    case OP_DIVIDE: EACH(a[i] / b[i]);
    case OP_REMAINDER: EACH(fmodf(a[i], b[i]));
    case OP_MIN: EACH(lane_select((a[i] < b[i]) | (isnan(a[i]) != 0), a[i], b[i]));
    case OP_MAX: EACH(lane_select((a[i] > b[i]) | (isnan(a[i]) != 0), a[i], b[i]));
    case OP_LESS: EACH(lane_select(a[i] < b[i], 1, 0));
    case OP_LESS_EQUAL: EACH(lane_select(a[i] <= b[i], 1, 0));
    case OP_EQUAL: EACH(lane_select(a[i] == b[i], 1, 0));
    case OP_NOT_EQUAL: EACH(lane_select(a[i] != b[i], 1, 0));
    case OP_SELECT: EACH(lane_select(a[i] != 0, b[i], c[i]));
    default: return;
    }
}

LANE_INLINE void generate(const struct step *step, size_t groups, uint32_t first_column, float *restrict to) {
    const float constant = step->constant;
    if (step->operation == OP_CONSTANT) {
        EACH(constant);
    }
    EACH((float)(int32_t)(first_column + (uint32_t)i));
}

LANE_INLINE void gather(const float *restrict from, size_t stride, size_t count, float *restrict to) {
    if (stride == 1) {
        memcpy(to, from, count * sizeof *to);
    } else {
        for (size_t i = 0; i < count; i++)
            to[i] = from[i * stride];
    }
    for (size_t i = count; i % LANES != 0; i++)
        to[i] = 1;
}

LANE_INLINE void run_block(const struct program *program, struct evaluate_range block) {
    alignas(64) float slots[PROGRAM_SLOTS_MAX][BLOCK_COLUMNS];
    const size_t groups = divide_up(block.count, LANES);
    const size_t stride = program->vector_count;
    const struct step *steps = program->steps;

    for (const struct step *step = steps; step < steps + program->step_count; step++) {
        float *to = slots[step->slot];
        if (step->operation == OP_X)
            gather(block.x, 1, block.count, to);
        else if (step->operation == OP_VECTOR)
            gather(block.vectors + block.first_column * stride + step->vector, stride, block.count, to);
        else if (operation_operands(step->operation) == 0)
            generate(step, groups, block.first_column, to);
        else
            compute(step->operation, groups, to, slots[steps[step->operands[0]].slot],
                    slots[steps[step->operands[1]].slot], slots[steps[step->operands[2]].slot]);
    }
    memcpy(block.x, slots[steps[program->step_count - 1].slot], block.count * sizeof *block.x);
}

typedef void run_block_fn(const struct program *, struct evaluate_range);

static void run_portable(const struct program *program, struct evaluate_range block) {
    run_block(program, block);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void run_avx2(const struct program *program,
                                                     struct evaluate_range block) {
    run_block(program, block);
}

__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl"))) static void
run_avx512(const struct program *program, struct evaluate_range block) {
    run_block(program, block);
}

static run_block_fn *const runners[] = {run_portable, run_avx2, run_avx512};

enum evaluate_isa evaluate_widest_isa(void) {
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        return EVALUATE_AVX512;
    return __builtin_cpu_supports("avx2") ? EVALUATE_AVX2 : EVALUATE_PORTABLE;
}
#else
static run_block_fn *const runners[] = {run_portable};

enum evaluate_isa evaluate_widest_isa(void) {
    return EVALUATE_PORTABLE;
}
#endif

void evaluate_program(const struct program *program, enum evaluate_isa isa, struct evaluate_range range) {
    for (uint32_t done = 0; done < range.count; done += BLOCK_COLUMNS) {
        uint32_t count = range.count - done < BLOCK_COLUMNS ? range.count - done : BLOCK_COLUMNS;
        runners[isa](program, (struct evaluate_range){range.vectors, range.first_column + done, count,
                                                      range.x + done});
    }
}

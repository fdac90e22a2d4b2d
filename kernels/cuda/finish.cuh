/* The one way from accumulators to results, shared by every kernel that multiplies: the epilogue, then either
 * rounding and a store, or a summary of each group of 16 columns for `select_rows`. */
#pragma once

#include "kernels/cuda/rows.cuh"

#ifdef LINKED_EPILOGUE
extern "C" __device__ float matmuld_epilogue(float x, int n, const float *v);
#endif

struct alignas(16) RowTarget {
    uint64_t c;
    uint32_t output;
    uint32_t threshold;
};

/* The threshold only ever rises, so one that an earlier slice is still updating is merely less strict. */
DEVICE RowTarget row_target(const finish_params &p, uint32_t row) {
    if (row >= p.rows.count)
        return {0, OUTPUT_NONE, 0};
    row_entry entry = row_at(p.rows, row);
    uint32_t threshold =
        entry.output == OUTPUT_TOP_K ? __ldcg(at<uint32_t>(p.selection.thresholds) + row) : 0;
    return {entry.c, entry.output, threshold};
}

DEVICE void store_dense(const finish_params &p, RowTarget target, uint32_t n, const float (&x)[4],
                        int count) {
    if (target.output == OUTPUT_F32) {
        uint64_t to = target.c + 4 * static_cast<uint64_t>(n);
        if (count == 4 && to % 16 == 0) {
            *at<float4>(to) = make_float4(canonical(x[0]), canonical(x[1]), canonical(x[2]), canonical(x[3]));
            return;
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (i < count)
                at<float>(to)[i] = canonical(x[i]);
        return;
    }
    uint64_t to = target.c + 2 * static_cast<uint64_t>(n);
    uint32_t pairs[2] = {narrow_pair(x[0], x[1], p.bf16), narrow_pair(x[2], x[3], p.bf16)};
    if (count == 4 && to % 8 == 0) {
        *at<uint2>(to) = make_uint2(pairs[0], pairs[1]);
        return;
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (i < count)
            at<uint16_t>(to)[i] = static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16));
}

/* A group's sum, or its sum of exp(x - largest), in a fixed tree. */
DEVICE float group_sum(uint32_t output, uint32_t key, const float (&x)[4], int count) {
    float largest = value_of(key, output);
    float terms[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        terms[i] = x[i];
        if (output == OUTPUT_LOGSUMEXP)
            terms[i] = x[i] == largest ? 1 : __expf(__fsub_rn(x[i], largest));
        if (i >= count)
            terms[i] = 0;
    }
    float sum = __fadd_rn(__fadd_rn(terms[0], terms[1]), __fadd_rn(terms[2], terms[3]));
    sum = __fadd_rn(sum, __shfl_xor_sync(WHOLE_WARP, sum, 1));
    return __fadd_rn(sum, __shfl_xor_sync(WHOLE_WARP, sum, 2));
}

/* Top-k needs a group's scores only if its best one beats the row's threshold, which soon becomes rare. */
DEVICE void summarise(const finish_params &p, RowTarget target, uint32_t row, uint32_t column,
                      const float (&x)[4], int count) {
    group_summary summary = {0, 0};
#pragma unroll
    for (int i = 0; i < 4; i++)
        summary.key = max(summary.key, i < count ? key_of(x[i], target.output) : 0);
    summary.key = max(summary.key, __shfl_xor_sync(WHOLE_WARP, summary.key, 1));
    summary.key = max(summary.key, __shfl_xor_sync(WHOLE_WARP, summary.key, 2));
    if (__any_sync(WHOLE_WARP, target.output == OUTPUT_SUM || target.output == OUTPUT_LOGSUMEXP))
        summary.sum = group_sum(target.output, summary.key, x, count);
    if (count <= 0 || target.output < OUTPUT_TOP_K)
        return;

    uint32_t index = row * p.selection.pitch + column;
    if (column % GROUP_COLUMNS == 0)
        at<group_summary>(p.selection.summaries)[index / GROUP_COLUMNS] = summary;
    if (target.output == OUTPUT_TOP_K && summary.key > target.threshold)
        *at<float4>(p.selection.scores + 4 * static_cast<uint64_t>(index)) =
            make_float4(x[0], x[1], x[2], x[3]);
}

/* The whole warp calls this. Each lane brings four consecutive columns of one row, counted from the slice's
 * first, and each four lanes one group. Rows and columns of padding are dropped here. */
DEVICE void finish(const finish_params &p, RowTarget target, uint32_t row, uint32_t column, float4 values) {
    float x[4] = {values.x, values.y, values.z, values.w};
    int count = target.output == OUTPUT_NONE ? 0 : min(4, static_cast<int>(p.columns - column));
    uint32_t n = p.first_column + column;
#ifdef LINKED_EPILOGUE
    if (count > 0) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            /* Padding repeats the last real column, so that the epilogue never sees an n beyond N. */
            uint64_t real = n + min(i, count - 1);
            x[i] = matmuld_epilogue(x[i], static_cast<int>(real),
                                    at<const float>(p.vectors) + real * p.vector_count);
        }
    }
#endif
    if (p.selection.summaries != 0)
        summarise(p, target, row, column, x, count);
    if (count > 0 && target.output <= OUTPUT_F32)
        store_dense(p, target, n, x, count);
}

constexpr uint32_t WIDE_PITCH = 64 + 4;

/* 128 threads finish `rows` rows of 64 columns that lie in shared memory, a half warp to a row, so that
 * results cross the link in whole 128-byte lines. */
DEVICE void finish_wide(const finish_params &p, const RowTarget *targets, const float *tile, uint32_t rows,
                        uint32_t first_row, uint32_t first_column) {
    uint32_t column = threadIdx.x % 16 * 4;
#pragma unroll 2
    for (uint32_t row = threadIdx.x % 128 / 16; row < rows; row += 8) {
        float4 values = *reinterpret_cast<const float4 *>(tile + row * WIDE_PITCH + column);
        finish(p, targets[row], first_row + row, first_column + column, values);
    }
}

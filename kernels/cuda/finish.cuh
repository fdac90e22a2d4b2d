/* The way from accumulators to results, shared by every kernel that multiplies: the epilogue, then either
 * rounding and a store, or a summary of each group of 16 columns for `select_rows`. */
#pragma once

#include "kernels/cuda/rows.cuh"

#ifdef LINKED_EPILOGUE
extern "C" __device__ float matmuld_epilogue(float x, int n, const float *v);
constexpr bool HAS_EPILOGUE = true;
#else
DEVICE float matmuld_epilogue(float x, int, const float *) {
    return x;
}
constexpr bool HAS_EPILOGUE = false;
#endif

struct alignas(16) RowTarget {
    uint64_t c;
    uint16_t output;
    int16_t shift;
    uint32_t threshold;
};

/* The threshold only ever rises, so one that an earlier slice is still updating is merely less strict. */
DEVICE RowTarget row_target(const finish_params &p, uint32_t row) {
    if (row >= p.rows.count)
        return {0, OUTPUT_NONE, 0, 0};
    row_entry entry = row_at(p.rows, row);
    int16_t shift = p.shifts != 0 ? __ldcg(at<int32_t>(p.shifts) + row) : 0;
    uint32_t threshold =
        entry.output == OUTPUT_TOP_K ? __ldcg(at<uint32_t>(p.selection.thresholds) + row) : 0;
    return {entry.c, entry.output, shift, threshold};
}

/* What the epilogue is given for a sum: the row's shift is undone, and a cosine is clamped. */
DEVICE float product_of(float sum, int shift, bool normalize) {
    return normalize ? clamp_cosine(sum) : sum * power_of_two(-shift);
}

/* Rounds and stores the first `count` of four values from column `n` on. */
DEVICE void store_dense(RowTarget target, uint32_t n, const float (&x)[4], int count) {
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
    bool bf16 = target.output == OUTPUT_BF16;
    uint32_t pairs[2] = {narrow_pair(x[0], x[1], bf16), narrow_pair(x[2], x[3], bf16)};
    if (count == 4 && to % 8 == 0) {
        *at<uint2>(to) = make_uint2(pairs[0], pairs[1]);
        return;
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (i < count)
            at<uint16_t>(to)[i] = static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16));
}

/* Finishes four consecutive columns of one row, counted from the slice's first: applies the epilogue, and
 * stores them if the row is dense. Rows and columns of padding are dropped here. */
DEVICE float4 finish(const finish_params &p, RowTarget target, uint32_t column, float4 values) {
    float x[4] = {values.x, values.y, values.z, values.w};
    int count = min(4, static_cast<int>(p.columns - column));
    uint32_t n = p.first_column + column;
    if (count <= 0 || target.output == OUTPUT_NONE)
        return values;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        /* Padding repeats the last real column, so that the epilogue never sees an n beyond N. */
        uint64_t real = n + min(i, count - 1);
        x[i] = matmuld_epilogue(product_of(x[i], target.shift, p.normalize), static_cast<int>(real),
                                at<const float>(p.vectors) + real * p.vector_count);
    }
    if (target.output <= OUTPUT_F32)
        store_dense(target, n, x, count);
    return make_float4(x[0], x[1], x[2], x[3]);
}

template <class Combine> DEVICE float group_tree(const float (&x)[GROUP_COLUMNS], Combine combine) {
    float level[GROUP_COLUMNS / 2];
#pragma unroll
    for (int i = 0; i < GROUP_COLUMNS / 2; i++)
        level[i] = combine(x[i], x[i + GROUP_COLUMNS / 2]);
#pragma unroll
    for (int half = GROUP_COLUMNS / 4; half > 0; half /= 2)
#pragma unroll
        for (int i = 0; i < half; i++)
            level[i] = combine(level[i], level[i + half]);
    return level[0];
}

/* The best of a group for any reduction, and its sum, or its sum of exp(x - best). Columns from `count` on
 * repeat the first, which changes no maximum. */
DEVICE group_summary group_reduce(uint32_t output, float (&x)[GROUP_COLUMNS], int count) {
    bool small = prefers_small(output), skips_nan = output == OUTPUT_NANMIN || output == OUTPUT_NANMAX;
    float best = group_tree(x, [=](float a, float b) {
        return !skips_nan && (isnan(a) || isnan(b)) ? a + b : small ? fminf(a, b) : fmaxf(a, b);
    });
#pragma unroll
    for (int i = 0; i < GROUP_COLUMNS; i++) {
        if (output == OUTPUT_LOGSUMEXP)
            x[i] = x[i] == best ? 1 : __expf(x[i] - best);
        if (i >= count)
            x[i] = 0;
    }
    return {key_of(best, output), group_tree(x, [](float a, float b) { return a + b; })};
}

/* Top-k needs a group's summary and scores only if its best one beats the row's threshold, which soon becomes
 * rare. */
DEVICE void summarise(const finish_params &p, RowTarget target, uint32_t row, uint32_t column,
                      const float *group) {
    int count = static_cast<int>(p.columns - column);
    if (count <= 0 || target.output < OUTPUT_TOP_K || target.output == OUTPUT_NONE)
        return;
    alignas(16) float x[GROUP_COLUMNS];
    auto *quads = reinterpret_cast<float4 *>(x);
#pragma unroll
    for (int i = 0; i < GROUP_COLUMNS / 4; i++)
        quads[i] = reinterpret_cast<const float4 *>(group)[i];
    if (!HAS_EPILOGUE && (p.normalize || target.shift != 0)) { /* with one, `finish` has done this */
#pragma unroll
        for (float &value : x)
            value = product_of(value, target.shift, p.normalize);
    }
    if (count < GROUP_COLUMNS) {
#pragma unroll
        for (int i = 1; i < GROUP_COLUMNS; i++)
            x[i] = i < count ? x[i] : x[0];
    }

    uint32_t index = row * p.selection.pitch + column;
    group_summary *summary = at<group_summary>(p.selection.summaries) + index / GROUP_COLUMNS;
    if (target.output != OUTPUT_TOP_K) {
        *summary = group_reduce(target.output, x, count);
        return;
    }
    uint32_t key = key_of(group_tree(x, [](float a, float b) { return fmaxf(a, b); }), OUTPUT_TOP_K);
    if (key > target.threshold) {
        *summary = {key, 0};
#pragma unroll
        for (int i = 0; i < GROUP_COLUMNS / 4; i++)
            at<float4>(p.selection.scores)[index / 4 + i] = quads[i];
    }
}

/* The pitch in shared memory of a tile of results; see accumulators_store. */
template <int COLUMNS> constexpr uint32_t TILE_PITCH = COLUMNS + 4;

/* A warp finishes the first 16, 32, 48 or 64 columns of 8 rows that lie in shared memory. Dense rows go four
 * columns to a lane, so that they cross the link in whole lines; the others a group to a lane, which needs no
 * shuffles. */
template <int COLUMNS>
DEVICE void finish_rows(const finish_params &p, const RowTarget *targets, float *tile, uint32_t first_row,
                        uint32_t first_column, uint32_t width) {
    uint32_t lane = lane_id();
    if (HAS_EPILOGUE || p.has_dense_rows) {
        uint32_t quads_log2 = width == 16   ? 2
                              : width == 32 ? 3
                                            : 4,
                 column = 4 * (lane & ((1 << quads_log2) - 1));
#pragma unroll 1
        for (uint32_t row = lane >> quads_log2; row < 8 && column < width; row += 32 >> quads_log2) {
            auto *quad = reinterpret_cast<float4 *>(tile + row * TILE_PITCH<COLUMNS> + column);
            float4 finished = finish(p, targets[row], first_column + column, *quad);
            if (HAS_EPILOGUE)
                *quad = finished;
        }
    }
    if (p.selection.summaries != 0) {
        uint32_t row = lane % 8, column = lane / 8 * GROUP_COLUMNS;
        __syncwarp();
        if (column < width)
            summarise(p, targets[row], first_row + row, first_column + column,
                      tile + row * TILE_PITCH<COLUMNS> + column);
    }
}

/* Turns a client's row into the row that is multiplied: of the matrix's type, normalised or shifted into
 * range, and padded. GATHER_THREADS threads share a row, and each takes *runs* of eight values. */
#pragma once

#include <string.h>

#include "kernels/cuda/rows.cuh"

static_assert(GATHER_THREADS == SQUARES_SUMS && SQUARES_RUN == 8 && SQUARES_FOLD == 32,
              "a thread holds one partial sum of squares, and a warp folds them");

constexpr uint32_t CONVERT_BARRIER = 2;

/* A thread loads this many runs at once, because each load is a round trip across the link. */
constexpr uint32_t RUNS_AT_ONCE = 4, CONVERT_STEP_K = RUNS_AT_ONCE * GATHER_BLOCK_K;

struct Runs {
    float x[RUNS_AT_ONCE][8];
};

/* A kernel that outlives a request must not find the last one's row in a cache, and so asks for FRESH loads.
 * Each of those crosses the link, so they are only for rows that are aligned to 16 bytes. */
template <bool FRESH> DEVICE uint4 piece_load(uint64_t from) {
    return FRESH ? __ldcv(at<uint4>(from)) : *at<uint4>(from);
}

/* A run of f32 is two pieces. If each lane loaded its own, every line would cross the link twice. So eight
 * lanes load one line at a time, and then each swaps a piece with the lane four away. */
template <bool FRESH> DEVICE void wide_runs_read(Runs &runs, uint64_t a, uint32_t first, uint32_t end) {
    bool is_upper = lane_id() & 4;
    uint4 pieces[RUNS_AT_ONCE][2] = {};
#pragma unroll
    for (uint32_t i = 0; i < 2 * RUNS_AT_ONCE; i++) {
        uint32_t k = first - (is_upper ? 28 : 0) + i / 2 * GATHER_BLOCK_K + i % 2 * 32;
        if (k < end)
            pieces[i / 2][i % 2] = piece_load<FRESH>(a + 4 * k);
    }
#pragma unroll
    for (uint32_t run = 0; run < RUNS_AT_ONCE; run++) {
        float x[8];
        memcpy(x, pieces[run], sizeof x);
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            float other = __shfl_xor_sync(WHOLE_WARP, is_upper ? x[i] : x[4 + i], 4);
            runs.x[run][i] = is_upper ? other : x[i];
            runs.x[run][4 + i] = is_upper ? x[4 + i] : other;
        }
    }
}

template <bool FRESH>
DEVICE void narrow_runs_read(Runs &runs, uint64_t a, bool bf16, uint32_t first, uint32_t end) {
    uint4 pieces[RUNS_AT_ONCE] = {};
#pragma unroll
    for (uint32_t run = 0, k = first; run < RUNS_AT_ONCE; run++, k += GATHER_BLOCK_K)
        if (k < end)
            pieces[run] = piece_load<FRESH>(a + 2 * k);
#pragma unroll
    for (uint32_t run = 0; run < RUNS_AT_ONCE; run++) {
        uint32_t words[4] = {pieces[run].x, pieces[run].y, pieces[run].z, pieces[run].w};
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            runs.x[run][i] = widen(words[i / 2] >> i % 2 * 16, bf16);
    }
}

/* The runs that start at `first`, GATHER_BLOCK_K apart, with zeros from `end` on. The whole warp calls it. */
template <bool FRESH> DEVICE Runs runs_read(uint64_t a, uint32_t a_type, uint32_t first, uint32_t end) {
    bool is_f32 = a_type == VALUES_F32, bf16 = a_type == VALUES_BF16;
    Runs runs = {};
    if (!FRESH && a % 16 != 0) {
#pragma unroll
        for (uint32_t i = 0; i < RUNS_AT_ONCE * 8; i++) {
            uint32_t k = first + i / 8 * GATHER_BLOCK_K + i % 8;
            if (k < end)
                runs.x[i / 8][i % 8] = is_f32 ? at<float>(a)[k] : widen(at<uint16_t>(a)[k], bf16);
        }
        return runs;
    }
    if (is_f32)
        wide_runs_read<FRESH>(runs, a, first, end);
    else
        narrow_runs_read<FRESH>(runs, a, bf16, first, end);
    /* The row's last piece may reach past it, but not into another page. */
    if (end % 8 != 0) {
#pragma unroll
        for (uint32_t i = 0; i < RUNS_AT_ONCE * 8; i++)
            if (first + i / 8 * GATHER_BLOCK_K + i % 8 >= end)
                runs.x[i / 8][i % 8] = 0;
    }
    return runs;
}

/* What is known of a whole row: the sum of its squares if it is normalised, else its largest value's bits. */
struct RowSize {
    double squares;
    uint32_t largest;
};

DEVICE void size_add(RowSize &size, const Runs &runs, bool normalize) {
    const float *x = &runs.x[0][0];
    if (normalize) {
#pragma unroll
        for (uint32_t i = 0; i < RUNS_AT_ONCE * 8; i++)
            size.squares = fma(static_cast<double>(x[i]), static_cast<double>(x[i]), size.squares);
    } else {
#pragma unroll
        for (uint32_t i = 0; i < RUNS_AT_ONCE * 8; i++)
            size.largest = max(size.largest, __float_as_uint(x[i]) & 0x7fffffff);
    }
}

DEVICE RowSize size_share(RowSize size, uint32_t thread, bool normalize) {
    __shared__ RowSize warps[GATHER_THREADS / 32];
    for (int distance = 16; normalize && distance > 0; distance /= 2)
        size.squares += __shfl_xor_sync(WHOLE_WARP, size.squares, distance);
    size.largest = __reduce_max_sync(WHOLE_WARP, size.largest);
    sync_some(CONVERT_BARRIER, GATHER_THREADS); /* the row before has been read */
    if (lane_id() == 0)
        warps[thread / 32] = size;
    sync_some(CONVERT_BARRIER, GATHER_THREADS);
    size = {};
    for (RowSize part : warps)
        size = {size.squares + part.squares, max(size.largest, part.largest)};
    return size;
}

/* No word that this stores has all its bits set. */
DEVICE void run_store(uint64_t row, uint32_t type, uint32_t k, const float (&x)[8]) {
    if (type == VALUES_F32) {
#pragma unroll
        for (int i = 0; i < 8; i += 4)
            __stcg(at<float4>(row + 4 * (k + i)), make_float4(canonical(x[i]), canonical(x[i + 1]),
                                                              canonical(x[i + 2]), canonical(x[i + 3])));
        return;
    }
    bool bf16 = type == VALUES_BF16;
    __stcg(at<uint4>(row + 2 * k), make_uint4(narrow_pair(x[0], x[1], bf16), narrow_pair(x[2], x[3], bf16),
                                              narrow_pair(x[4], x[5], bf16), narrow_pair(x[6], x[7], bf16)));
}

/* Converts values `first` to `end` of the row at `a` into the row at `to`, and returns its shift. Where
 * needs_whole_row holds, they must be all of it; what one step cannot hold is then read twice. */
template <bool FRESH>
DEVICE int convert_row(row_format format, uint64_t a, uint32_t a_type, uint64_t to, uint32_t thread,
                       uint32_t first, uint32_t end) {
    uint32_t own = first + 8 * thread, known = min(end, format.k);
    bool is_whole = needs_whole_row(format, a_type), is_held = is_whole && end <= CONVERT_STEP_K;
    Runs runs = {};
    double scale = 1;
    int shift = 0;
    if (is_whole) {
        RowSize size = {};
#pragma unroll 1
        for (uint32_t k = own; k - 8 * lane_id() < known; k += CONVERT_STEP_K) {
            runs = runs_read<FRESH>(a, a_type, k, known);
            size_add(size, runs, format.normalize);
        }
        size = size_share(size, thread, format.normalize);
        if (size.squares != 0)
            scale = 1 / sqrt(size.squares);
        shift = row_shift(static_cast<value_type>(format.type), size.largest);
    }
#pragma unroll 1
    while (own - 8 * lane_id() < end) {
        if (!is_held)
            runs = runs_read<FRESH>(a, a_type, own, known);
#pragma unroll
        for (uint32_t run = 0; run < RUNS_AT_ONCE; run++, own += GATHER_BLOCK_K) {
            if (format.normalize) {
                for (float &value : runs.x[run])
                    value = static_cast<float>(value * scale);
            } else if (shift != 0) {
                for (float &value : runs.x[run])
                    value *= power_of_two(shift);
            }
            if (own < end)
                run_store(to, format.type, own, runs.x[run]);
        }
    }
    return shift;
}

DEVICE uint32_t padded_values(row_format format) {
    return format.row_bytes / value_bytes(static_cast<value_type>(format.type));
}

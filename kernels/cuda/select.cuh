/* Folds one slice's group summaries into each row's top k or reduction, a block to a row, and writes the
 * answer after the last slice. No answer depends on where the slices were cut, or on the order in which
 * atomics land. */
#pragma once

#include "kernels/cuda/block_select.cuh"
#include "kernels/cuda/rows.cuh"

constexpr uint32_t FOLD_LANES = 256;

struct SliceOfRow {
    group_summary *summaries;
    const float *scores;
    uint32_t groups;
    uint64_t state;
};

struct Shortlist {
    uint64_t ranks[2 * SELECT_THREADS];
    uint16_t groups[SELECT_COLUMNS_MAX / GROUP_COLUMNS];
    uint32_t count, group_count;
};

/* A bitonic sort of the first `count` ranks, descending, after which the best k remain. Returns how many. */
DEVICE uint32_t shortlist_trim(Shortlist &list, uint32_t count, uint32_t k) {
    uint32_t size = 2;
    while (size < count)
        size *= 2;
    for (uint32_t i = count + threadIdx.x; i < size; i += SELECT_THREADS)
        list.ranks[i] = 0;
    __syncthreads();
    for (uint32_t run = 2; run <= size; run *= 2) {
        for (uint32_t gap = run / 2; gap > 0; gap /= 2) {
            uint32_t i = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
            if (i < size) {
                uint64_t first = list.ranks[i], second = list.ranks[i + gap];
                if ((first < second) == ((i & run) == 0)) {
                    list.ranks[i] = second;
                    list.ranks[i + gap] = first;
                }
            }
            __syncthreads();
        }
    }
    if (threadIdx.x == 0)
        list.count = min(count, k);
    __syncthreads();
    return min(count, k);
}

/* The least key worth a look. If k threads each know of a value that reaches some key, so does the k-th best.
 */
DEVICE uint32_t least_useful_key(const SliceOfRow &slice, uint32_t threshold, uint32_t k) {
    uint32_t best = 0;
    for (uint32_t group = threadIdx.x; group < slice.groups; group += SELECT_THREADS)
        best = max(best, slice.summaries[group].key);
    uint32_t least = 0;
    if (static_cast<uint32_t>(__syncthreads_count(best > threshold)) > max(k, SELECT_THREADS / GROUP_COLUMNS))
        for (uint32_t bit = 1U << 31; bit >= 1U << 16; bit /= 2)
            if (static_cast<uint32_t>(__syncthreads_count(best >= (least | bit))) >= k)
                least |= bit;
    return max(least, threshold + 1);
}

DEVICE void select_top_k(const select_params &p, const row_entry &entry, const SliceOfRow &slice) {
    __shared__ Shortlist list;
    static_assert(SELECT_STATE_BYTES == SELECT_THREADS * sizeof(uint64_t), "a thread for each of the k");
    uint32_t thread = threadIdx.x, k = entry.top_k, count = min(k, p.first_column);
    uint32_t *threshold = at<uint32_t>(p.selection.thresholds) + blockIdx.x;
    if (thread < count)
        list.ranks[thread] = at<uint64_t>(slice.state)[thread];
    if (thread == 0)
        list.count = count, list.group_count = 0;

    uint32_t least = least_useful_key(slice, *threshold, k);
    for (uint32_t group = thread; group < slice.groups; group += SELECT_THREADS) {
        uint32_t key = slice.summaries[group].key;
        if (key != 0)
            slice.summaries[group].key = 0;
        if (key >= least)
            list.groups[atomicAdd(&list.group_count, 1)] = group;
    }
    __syncthreads();

    uint64_t bar = static_cast<uint64_t>(least) << 32;
    uint32_t values = list.group_count * GROUP_COLUMNS;
    for (uint32_t done = 0; done < values; done += SELECT_THREADS) {
        uint32_t i = done + thread;
        uint32_t column =
            i < values ? list.groups[i / GROUP_COLUMNS] * GROUP_COLUMNS + i % GROUP_COLUMNS : p.columns;
        uint64_t rank = column < p.columns ? rank_of(slice.scores[column], p.first_column + column) : 0;
        if (rank >= bar)
            list.ranks[atomicAdd(&list.count, 1)] = rank;
        count += __syncthreads_count(rank >= bar);
        if (count > SELECT_THREADS || done + SELECT_THREADS >= values) {
            count = shortlist_trim(list, count, k);
            if (count == k)
                bar = max(bar, list.ranks[k - 1]);
        }
    }

    if (thread >= count)
        return;
    uint64_t rank = list.ranks[thread];
    if (p.is_last) {
        rank_store(entry, thread, rank);
        return;
    }
    at<uint64_t>(slice.state)[thread] = rank;
    if (thread == k - 1)
        *threshold = rank >> 32;
}

/* For a k that shared memory has no room for. The list is in device memory, and is sorted only at the end. */
DEVICE void select_many(const select_params &p, const row_entry &entry, const SliceOfRow &slice) {
    __shared__ uint32_t results_before, listed;
    static_assert(SELECT_RANKS_PER_RESULT >= 2, "a list takes one more value from each thread");
    uint32_t thread = threadIdx.x, k = entry.top_k, count = min(k, p.first_column);
    if (thread == 0)
        results_before = 0, listed = count;
    __syncthreads();
    for (uint32_t row = thread; row < blockIdx.x; row += SELECT_THREADS)
        atomicAdd(&results_before, row_at(p.rows, row).top_k);
    uint32_t *threshold = at<uint32_t>(p.selection.thresholds) + blockIdx.x, least = *threshold + 1;
    __syncthreads();
    uint64_t *ranks = at<uint64_t>(p.state) + SELECT_RANKS_PER_RESULT * results_before;

    for (uint32_t done = 0; done < p.columns; done += SELECT_THREADS) {
        uint32_t column = done + thread;
        bool may_count = column < p.columns && slice.summaries[column / GROUP_COLUMNS].key >= least;
        uint64_t rank = may_count ? rank_of(slice.scores[column], p.first_column + column) : 0;
        if (rank >> 32 >= least)
            ranks[atomicAdd(&listed, 1)] = rank;
        count += __syncthreads_count(rank >> 32 >= least);
        uint32_t most = done + SELECT_THREADS < p.columns ? SELECT_RANKS_PER_RESULT * k - SELECT_THREADS : k;
        if (count > most) {
            uint64_t bar = block_kth_largest<uint64_t>(count, k, [&](uint32_t i) { return ranks[i]; });
            if (thread == 0)
                listed = k;
            count = block_keep(ranks, count, [&](uint64_t other) { return other >= bar; });
            least = (bar >> 32) + 1;
        }
    }
    for (uint32_t group = thread; group < slice.groups; group += SELECT_THREADS)
        slice.summaries[group].key = 0;
    if (!p.is_last) {
        if (thread == 0)
            *threshold = least - 1;
        return;
    }
    block_sort(ranks, k, [](uint64_t first, uint64_t second) { return first > second; });
    for (uint32_t i = thread; i < k; i += SELECT_THREADS)
        rank_store(entry, i, ranks[i]);
}

/* For logsumexp, `sum` is relative to the value that `key` stands for. */
struct Fold {
    double sum;
    uint32_t key;
};

DEVICE Fold fold(Fold first, Fold second, uint32_t output) {
    if (output == OUTPUT_LOGSUMEXP && first.key != second.key && first.key != 0 && second.key != 0) {
        double scale = expf(-fabsf(value_of(first.key, output) - value_of(second.key, output)));
        if (first.key < second.key)
            first.sum *= scale;
        else
            second.sum *= scale;
    }
    return {__dadd_rn(first.sum, second.sum), max(first.key, second.key)};
}

/* Lane i folds groups i, i + 256, … of the whole row in order; then the lanes fold in halves. */
DEVICE void select_reduce(const select_params &p, const row_entry &entry, const SliceOfRow &slice) {
    __shared__ Fold lanes[FOLD_LANES];
    static_assert(sizeof lanes <= SELECT_STATE_BYTES, "the lanes are the state");
    uint32_t lane = threadIdx.x;
    if (lane >= FOLD_LANES)
        return;
    Fold own = p.first_column == 0 ? Fold{0, 0} : at<Fold>(slice.state)[lane];
    uint32_t first_group = (lane - p.first_column / GROUP_COLUMNS) % FOLD_LANES;
#pragma unroll 4
    for (uint32_t group = first_group; group < slice.groups; group += FOLD_LANES)
        own = fold(own, {slice.summaries[group].sum, slice.summaries[group].key}, entry.output);
    for (uint32_t group = first_group; group < slice.groups; group += FOLD_LANES)
        slice.summaries[group].key = 0;
    if (!p.is_last) {
        at<Fold>(slice.state)[lane] = own;
        return;
    }
    for (uint32_t half = FOLD_LANES / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half)
            lanes[lane] = own;
        sync_some(1, FOLD_LANES);
        if (lane < half)
            own = fold(own, lanes[lane + half], entry.output);
    }
    if (lane != 0)
        return;
    float answer = entry.output == OUTPUT_SUM ? static_cast<float>(own.sum) : value_of(own.key, entry.output);
    if (entry.output == OUTPUT_LOGSUMEXP && isfinite(answer))
        answer = static_cast<float>(answer + log(own.sum));
    *at<float>(entry.c) = canonical(answer);
}

/* Few enough registers for a block to run beside one that multiplies. */
extern "C" __global__ void __maxnreg__(32) select_rows(const __grid_constant__ select_params p) {
    uint64_t row = blockIdx.x, start = row * p.selection.pitch;
    row_entry entry = row_at(p.rows, row);
    SliceOfRow slice = {at<group_summary>(p.selection.summaries) + start / GROUP_COLUMNS,
                        at<float>(p.selection.scores) + start,
                        (p.columns + GROUP_COLUMNS - 1) / GROUP_COLUMNS,
                        p.state + SELECT_LISTS_BYTES + row * SELECT_STATE_BYTES};
    if (entry.output == OUTPUT_TOP_K && entry.top_k > SELECT_THREADS)
        select_many(p, entry, slice);
    else if (entry.output == OUTPUT_TOP_K)
        select_top_k(p, entry, slice);
    else if (entry.output > OUTPUT_TOP_K)
        select_reduce(p, entry, slice);
}

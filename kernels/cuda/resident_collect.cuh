/* Picks up a request's results in device memory and stores them for the client, whole or as a top k.
 * With few rows, several blocks each take a *part* of a row's columns. */
#pragma once

#include "kernels/cuda/finish.cuh"
#include "kernels/cuda/resident_relay.cuh"

constexpr uint32_t LINK_BARRIER = 1;
static_assert(COLLECT_COLUMNS == 4 * LINK_THREADS, "a thread takes four columns");
static_assert(RESIDENT_TOP_K_MAX == 32, "a warp holds a top k, one place in each lane");

struct Part {
    uint32_t row, index, count; /* of the row's parts */
};

/* Calls `take(column, values)` in the whole warp, for each four of the part's results, and clears them. It
 * waits for PIECES of them at once. */
template <int PIECES, class Take>
DEVICE void results_take(const resident_params &p, uint32_t n, Part part, uint32_t thread, Take take) {
    uint64_t results = p.results + part.row * result_row_bytes(n);
    uint32_t step = part.count * COLLECT_COLUMNS;
#pragma unroll 1
    for (uint32_t first = part.index * COLLECT_COLUMNS + thread / 32 * 128; first < n;
         first += PIECES * step) {
        uint32_t column = first + 4 * lane_id(), count = 0;
#pragma unroll
        for (uint32_t i = 0; i < PIECES; i++)
            count += column + i * step < n;
        uint4 pieces[PIECES];
        pieces_await(p, results + 4 * column, 4 * step, count, pieces);
#pragma unroll
        for (uint32_t i = 0; i < PIECES && first + i * step < n; i++, column += step) {
            uint4 v = pieces[i];
            take(column,
                 {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)});
            if (i < count)
                piece_clear(results + 4 * column);
        }
    }
}

/* The best ranks that a warp has been offered, in descending order over its lanes. */
struct TopList {
    uint32_t k;
    uint64_t own = 0, least = 0; /* that is among the top k */

    __device__ void offer(const uint64_t (&four)[4]) {
        if (!__any_sync(WHOLE_WARP, max(max(four[0], four[1]), max(four[2], four[3])) > least))
            return;
        /* Each lane sorts its ranks, and gives up its first whenever that is the best in the warp. */
        uint64_t ranks[] = {own, four[0], four[1], four[2], four[3]};
        constexpr int NETWORK[][2] = {{0, 3}, {1, 4}, {0, 2}, {1, 3}, {0, 1}, {2, 4}, {1, 2}, {3, 4}, {2, 3}};
#pragma unroll
        for (auto [i, j] : NETWORK) {
            uint64_t lesser = min(ranks[i], ranks[j]);
            ranks[i] = max(ranks[i], ranks[j]);
            ranks[j] = lesser;
        }
#pragma unroll 1
        for (uint32_t place = 0; place < k; place++) {
            uint32_t key = ranks[0] >> 32, best = __reduce_max_sync(WHOLE_WARP, key);
            uint32_t rest = __reduce_max_sync(WHOLE_WARP, key == best ? static_cast<uint32_t>(ranks[0]) : 0);
            least = static_cast<uint64_t>(best) << 32 | rest;
            if (lane_id() == place)
                own = least;
            bool was_own = ranks[0] == least;
#pragma unroll
            for (int i = 0; i < 5; i++)
                ranks[i] = !was_own ? ranks[i] : i < 4 ? ranks[i + 1] : 0;
        }
    }

    /* Leaves the best of all the link warps in the first. The others start afresh. */
    __device__ void merge_warps(uint32_t thread) {
        __shared__ uint64_t lists[LINK_WARPS][32];
        sync_some(LINK_BARRIER, LINK_THREADS); /* the lists before have been read */
        lists[thread / 32][lane_id()] = own;
        sync_some(LINK_BARRIER, LINK_THREADS);
        own = least = 0;
        if (thread < 32)
            offer({lists[0][thread], lists[1][thread], lists[2][thread], lists[3][thread]});
    }
};

/* The other parts leave their lists in device memory, where the first picks them up, four ranks a thread. */
DEVICE void parts_merge(const resident_params &p, Part part, TopList &list, uint32_t thread) {
    uint64_t ranks = p.ranks + part.row * part.count * RESIDENT_TOP_K_MAX * sizeof(uint64_t);
    uint32_t length = (list.k + 3) / 4 * 4, total = (part.count - 1) * length;
    if (part.index > 0) {
        if (thread < length && !abandoned)
            __stcg(at<uint64_t>(ranks) + (part.index - 1) * length + thread, list.own);
        return;
    }
#pragma unroll 1
    for (uint32_t first = thread / 32 * 128; first < total; first += 4 * LINK_THREADS) {
        uint32_t own = first + 4 * lane_id();
        uint64_t from = ranks + own * sizeof(uint64_t), four[4];
        uint4 pieces[2];
        pieces_await(p, from, 16, own < total ? 2 : 0, pieces);
        memcpy(four, pieces, sizeof four);
        list.offer(four);
        if (own < total) {
            piece_clear(from);
            piece_clear(from + 16);
        }
    }
    list.merge_warps(thread);
}

DEVICE void collect_top_k(const resident_params &p, uint32_t n, Part part, const row_entry &entry,
                          uint32_t thread) {
    TopList list = {entry.top_k};
    results_take<2>(p, n, part, thread, [&](uint32_t column, const float(&x)[4]) {
        uint64_t ranks[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            ranks[i] = column + i < n ? rank_of(x[i], column + i) : 0;
        list.offer(ranks);
    });
    list.merge_warps(thread);
    if (part.count > 1)
        parts_merge(p, part, list, thread);
    if (part.index == 0 && thread < list.k)
        rank_store(entry, thread, list.own);
}

DEVICE void collect(const resident_params &p, const resident_request &r, uint32_t sequence, uint32_t pair,
                    uint32_t thread) {
    uint32_t n = r.n, parts = row_parts(&r, p.link_pairs), pairs = answering_pairs(&r, p.link_pairs);
    if (pair >= pairs)
        return;
    /* Only blocks that answer may clear, since nothing shows that any other has got this far. */
    uint32_t stale_bytes = RELAYED_SHIFTS_BYTES + r.stale_stages * STAGE_ROW_BYTES;
#pragma unroll 1
    for (uint32_t i = pair * LINK_THREADS + thread; 16 * i < stale_bytes; i += pairs * LINK_THREADS)
        piece_clear(relayed_shifts(p, !r.half) + 16 * i);

#pragma unroll 1
    for (Part part = {pair / parts, pair % parts, parts}; part.row < r.rows; part.row += p.link_pairs) {
        row_entry entry = request_row(p, r, part.row);
        if (entry.output == OUTPUT_TOP_K) {
            collect_top_k(p, n, part, entry, thread);
            continue;
        }
        results_take<4>(p, n, part, thread, [&](uint32_t column, const float(&x)[4]) {
            if (column < n)
                store_dense({entry.c, entry.output}, column, x, static_cast<int>(min(4, n - column)));
        });
    }
    /* The release covers the stores of all these threads, which the barrier has put before it. */
    sync_some(LINK_BARRIER, LINK_THREADS);
    if (thread == 0 && !abandoned)
        asm volatile(
            "st.release.sys.global.u32 [%0], %1;" ::"l"(at<resident_mailbox>(p.mailbox)->done + pair),
            "r"(sequence)
            : "memory");
}

/* The resident kernel's traffic across the link. The first blocks form pairs, which take the rows in turn.
 * The even block of a pair *relays* a row from the client into device memory, where every block can read it.
 * The odd block *collects* the row's results and stores them for the client in long runs. */
#pragma once

#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/finish.cuh"
#include "kernels/cuda/resident_wait.cuh"

constexpr uint32_t LINK_THREADS = 32 * LINK_WARPS, LINK_BARRIER = 1;
constexpr uint32_t COLLECT_PIECES = 12; /* that a thread waits for at once */
static_assert(RESIDENT_TOP_K_MAX == 32, "a warp holds a top k, one place in each lane");

DEVICE row_entry request_row(const resident_params &p, const resident_request &r, uint64_t row) {
    if (r.uses_table) {
        const uint4 *from = reinterpret_cast<const uint4 *>(at<resident_mailbox>(p.mailbox)->table + row);
        uint4 halves[] = {__ldcv(from), __ldcv(from + 1)};
        row_entry entry;
        static_assert(sizeof entry == sizeof halves);
        memcpy(&entry, halves, sizeof entry);
        return entry;
    }
    uint64_t c_offset =
        row * (r.output == OUTPUT_TOP_K ? 4 * r.top_k : (r.output == OUTPUT_F32 ? 4 : 2) * r.n);
    return {.a = r.a + row * r.k * value_bytes(static_cast<value_type>(r.a_type)),
            .c = r.c + c_offset,
            .indices = r.indices + c_offset,
            .top_k = r.top_k,
            .output = r.output,
            .a_type = r.a_type};
}

DEVICE void relay(const resident_params &p, const resident_request &r, uint32_t pair, uint32_t thread) {
    row_format format = {r.k, stages_of(r.k, r.type) * STAGE_ROW_BYTES, r.type, r.normalize};
#pragma unroll 1
    for (uint32_t row = pair; row < r.rows; row += p.link_pairs) {
        row_entry entry = request_row(p, r, row);
        int shift = convert_row<true>(format, entry.a, entry.a_type, p.a + row * format.row_bytes, thread, 0,
                                      padded_values(format));
        if (thread == 0 && r.has_shifts)
            __stcg(at<int>(p.shifts) + row, 2 * shift);
    }
}

/* The best ranks that a warp has been offered, in descending order over its lanes. */
struct TopList {
    uint32_t k;
    uint64_t own = 0, least = 0; /* that is among the top k */

    __device__ void offer(uint64_t rank) {
#pragma unroll 1
        for (uint32_t lanes; (lanes = __ballot_sync(WHOLE_WARP, rank > least)) != 0;) {
            uint64_t added = __shfl_sync(WHOLE_WARP, rank, __ffs(lanes) - 1);
            uint64_t better = __shfl_up_sync(WHOLE_WARP, own, 1);
            if (own < added)
                own = lane_id() > 0 && better < added ? better : added;
            least = __shfl_sync(WHOLE_WARP, own, k - 1);
            if (rank == added)
                rank = 0;
        }
    }
};

DEVICE void top_k_store(const row_entry &entry, TopList &list, uint32_t thread) {
    __shared__ uint64_t lists[LINK_THREADS - 32];
    if (thread >= 32)
        lists[thread - 32] = list.own;
    sync_some(LINK_BARRIER, LINK_THREADS);
    if (thread >= 32)
        return;
#pragma unroll 1
    for (uint32_t i = thread; i < LINK_THREADS - 32; i += 32)
        list.offer(lists[i]);
    if (thread < list.k)
        rank_store(entry, thread, list.own);
}

/* Calls `take(column, values)` in the whole warp, for each four of the row's results, and clears them. */
template <class Take>
DEVICE void results_take(const resident_params &p, const resident_request &r, uint32_t row, uint32_t thread,
                         Take take) {
    constexpr uint32_t STEP = 4 * LINK_THREADS;
    uint64_t results = p.results + row * result_row_bytes(r.n);
#pragma unroll 1
    for (uint32_t first = thread / 32 * 128; first < r.n; first += COLLECT_PIECES * STEP) {
        uint32_t column = first + 4 * lane_id(), count = (r.n + STEP - 1 - min(column, r.n)) / STEP;
        uint4 pieces[COLLECT_PIECES];
        pieces_await(p, results + 4 * column, 4 * STEP, count, pieces);
        /* Registers cannot be indexed, so the pieces move up, which leaves one copy of `take`. */
#pragma unroll 1
        for (uint32_t i = 0; i < COLLECT_PIECES && first + i * STEP < r.n; i++, column += STEP) {
            uint4 v = pieces[0];
            take(column,
                 {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)});
            if (i < count)
                piece_clear(results + 4 * column);
#pragma unroll
            for (uint32_t j = 1; j < COLLECT_PIECES; j++)
                pieces[j - 1] = pieces[j];
        }
    }
}

DEVICE void collect(const resident_params &p, const resident_request &r, uint32_t sequence, uint32_t pair,
                    uint32_t thread) {
    uint32_t n = r.n, row_bytes = stages_of(r.k, r.type) * STAGE_ROW_BYTES;
#pragma unroll 1
    for (uint32_t row = pair; row < r.rows; row += p.link_pairs) {
        row_entry entry = request_row(p, r, row);
        if (entry.output == OUTPUT_TOP_K) {
            TopList list = {entry.top_k};
            results_take(p, r, row, thread, [&](uint32_t column, const float(&x)[4]) {
                uint32_t best = key_of(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])), OUTPUT_TOP_K);
                if (!__any_sync(WHOLE_WARP, best >= list.least >> 32))
                    return;
#pragma unroll
                for (uint32_t i = 0; i < 4; i++)
                    list.offer(column + i < n ? rank_of(x[i], column + i) : 0);
            });
            top_k_store(entry, list, thread);
        } else {
            results_take(p, r, row, thread, [&](uint32_t column, const float(&x)[4]) {
                if (column < n)
                    store_dense({entry.c, entry.output}, column, x, static_cast<int>(min(4, n - column)));
            });
        }
        /* All of the row's results have come, so no block reads the row any more. */
        sync_some(LINK_BARRIER, LINK_THREADS);
        for (uint32_t offset = 16 * thread; offset < row_bytes; offset += 16 * LINK_THREADS)
            piece_clear(p.a + row * row_bytes + offset);
        if (thread == 0)
            __stcg(at<uint32_t>(p.shifts) + row, RESIDENT_EMPTY);
    }
    /* The release covers the stores of all these threads, which the barrier has put before it. */
    sync_some(LINK_BARRIER, LINK_THREADS);
    if (thread == 0 && !abandoned)
        asm volatile(
            "st.release.sys.global.u32 [%0], %1;" ::"l"(at<resident_mailbox>(p.mailbox)->done + pair),
            "r"(sequence)
            : "memory");
}

DEVICE void link(const resident_params &p, const resident_request &r, uint32_t sequence, uint32_t thread) {
    uint32_t pair = blockIdx.x / 2;
    if (pair >= p.link_pairs || pair >= r.rows)
        return;
    if (blockIdx.x % 2 == 1)
        collect(p, r, sequence, pair, thread);
    else if (thread < GATHER_THREADS)
        relay(p, r, pair, thread);
}

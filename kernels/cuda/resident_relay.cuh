/* Brings a request's rows across the link, from the client into device memory, where every block can read
 * them.
 */
#pragma once

#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/resident_wait.cuh"

constexpr uint32_t LINK_THREADS = 32 * LINK_WARPS;
constexpr uint32_t RELAYS_MAX = MULTIPLY_WARPS * WARP_ROWS;
constexpr uint32_t COPY_PIECES_MAX = 8, COPY_STEP_BYTES = 16 * LINK_THREADS;
static_assert(LINK_THREADS == GATHER_THREADS, "the link warps convert a row together");

DEVICE row_entry request_row(const resident_params &p, const resident_request &r, uint64_t row) {
    if (r.uses_table) {
        const uint4 *from = reinterpret_cast<const uint4 *>(at<resident_mailbox>(p.copy)->table + row);
        uint4 halves[] = {__ldcg(from), __ldcg(from + 1)};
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

/* RESIDENT_EMPTY is NaN in every type, and so is what takes its place. */
DEVICE uint32_t not_empty(uint32_t word) {
    return word == RESIDENT_EMPTY ? 0x7fff7fff : word;
}

/* A thread loads `at_once` pieces at a time, because each load is a round trip across the link. */
DEVICE void row_copy(uint64_t from, uint32_t bytes, uint64_t to, uint32_t padded_bytes, uint32_t at_once,
                     uint32_t thread) {
#pragma unroll 1
    for (uint32_t first = 16 * thread; first < padded_bytes; first += at_once * COPY_STEP_BYTES) {
        uint4 pieces[COPY_PIECES_MAX] = {};
#pragma unroll
        for (uint32_t i = 0, offset = first; i < COPY_PIECES_MAX; i++, offset += COPY_STEP_BYTES)
            if (i < at_once && offset < bytes)
                pieces[i] = piece_load<true>(from + offset);
#pragma unroll
        for (uint32_t i = 0, offset = first; i < COPY_PIECES_MAX; i++, offset += COPY_STEP_BYTES) {
            uint4 v = pieces[i];
            if (i < at_once && offset < padded_bytes)
                __stcg(at<uint4>(to + offset),
                       make_uint4(not_empty(v.x), not_empty(v.y), not_empty(v.z), not_empty(v.w)));
        }
    }
}

/* Together the relays ask for only as much as keeps the link busy. So the start of every row of the first
 * band comes first, and the blocks multiply while the rest crosses. */
DEVICE void relay(const resident_params &p, const resident_request &r, uint32_t pair, uint32_t thread) {
    row_format format = {r.k, stages_of(r.k, r.type) * STAGE_ROW_BYTES, r.type, r.normalize};
    uint32_t bytes = r.k * value_bytes(static_cast<value_type>(r.type));
    uint32_t relays = min(min(r.rows, p.link_pairs), RELAYS_MAX);
    uint32_t at_once = relays <= 4 ? COPY_PIECES_MAX : relays <= 8 ? 4 : relays <= 16 ? 2 : 1;
#pragma unroll 1
    for (uint32_t row = pair; row < r.rows && pair < relays; row += relays) {
        row_entry entry = request_row(p, r, row);
        if (r.uses_table) /* or a warp with nothing to copy could be late, and read the next request's */
            sync_some(CONVERT_BARRIER, LINK_THREADS);
        uint64_t to = relayed_rows(p, r.half) + row * format.row_bytes;
        int shift = 0;
        if (entry.a_type == r.type && !r.normalize && bytes % 16 == 0)
            row_copy(entry.a, bytes, to, format.row_bytes, at_once, thread);
        else
            shift = convert_row<true>(format, entry.a, entry.a_type, to, thread, 0, padded_values(format));
        if (thread == 0 && r.has_shifts)
            __stcg(at<int>(relayed_shifts(p, r.half)) + row, 2 * shift);
    }
}

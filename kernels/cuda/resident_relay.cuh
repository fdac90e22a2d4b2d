/* Brings a request's rows across the link, from the client into device memory, where every block can read
 * them.
 */
#pragma once

#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/resident_wait.cuh"

constexpr uint32_t LINK_THREADS = 32 * LINK_WARPS;
constexpr uint32_t RELAYS_MAX = MULTIPLY_WARPS * WARP_ROWS;
/* So many stages take as long to multiply as the next take to cross. More would only delay the first. */
constexpr uint32_t ROW_WARPS_MAX = 8;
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

/* Each warp brings one stage of a row at a time, so that together they ask for no more than keeps the link
 * busy. The start of every row then comes first, and the blocks multiply while the rest crosses. */
DEVICE void relay_copies(const resident_params &p, const resident_request &r, row_format format,
                         uint32_t relays, uint32_t warp) {
    uint32_t bytes = r.k * value_bytes(static_cast<value_type>(r.type));
#pragma unroll 1
    for (uint32_t first = 0; first < r.rows; first += relays) {
        uint32_t rows = min(r.rows - first, relays);
        uint32_t row_warps = min(relays * LINK_WARPS / rows, ROW_WARPS_MAX);
        if (warp >= rows * row_warps)
            continue;
        uint32_t row = first + warp % rows;
        uint64_t from = request_row(p, r, row).a, to = relayed_rows(p, r.half) + row * format.row_bytes;
#pragma unroll 1
        for (uint32_t along = warp / rows * STAGE_ROW_BYTES + 16 * lane_id(); along < format.row_bytes;
             along += row_warps * STAGE_ROW_BYTES) {
            uint4 v = along < bytes ? piece_load<true>(from + along) : uint4{};
            __stcg(at<uint4>(to + along),
                   make_uint4(not_empty(v.x), not_empty(v.y), not_empty(v.z), not_empty(v.w)));
        }
    }
}

DEVICE void relay(const resident_params &p, const resident_request &r, uint32_t pair, uint32_t thread) {
    row_format format = {r.k, stages_of(r.k, r.type) * STAGE_ROW_BYTES, r.type, r.normalize};
    uint32_t relays = min(p.link_pairs, RELAYS_MAX);
    if (pair >= relays)
        return;
    if (r.only_copies) {
        relay_copies(p, r, format, relays, pair * LINK_WARPS + thread / 32);
        return;
    }
#pragma unroll 1
    for (uint32_t row = pair; row < r.rows; row += relays) {
        row_entry entry = request_row(p, r, row);
        if (r.uses_table) /* or a warp with nothing to convert could be late, and read the next request's */
            sync_some(CONVERT_BARRIER, LINK_THREADS);
        uint64_t to = relayed_rows(p, r.half) + row * format.row_bytes;
        int shift = convert_row<true>(format, entry.a, entry.a_type, to, thread, 0, padded_values(format));
        if (thread == 0 && r.has_shifts)
            __stcg(at<int>(relayed_shifts(p, r.half)) + row, 2 * shift);
    }
}

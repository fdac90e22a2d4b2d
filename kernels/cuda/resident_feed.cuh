/* The resident kernel's two FIFOs, and the warps that fill them.
 *
 * A block takes a request one *band* of rows after another, each band over all of the block's *tiles* of
 * columns, and each tile stage by stage. B is fed in that order round and round, always a FIFO ahead, so that
 * its start is already there when the next request comes. If the block's share fits in the FIFO, it stays
 * there. */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/resident_wait.cuh"

/* A block's share of a request. */
struct Share {
    uint32_t column_warps, row_warps;
    uint32_t bands, tiles, stages;
    uint32_t first_column, column_step; /* of its tiles */

    __device__ uint32_t band_b_slots() const {
        return tiles * stages * column_warps;
    }
    __device__ uint32_t band_a_slots() const {
        return tiles * stages * row_warps;
    }
};

/* Tiles are dealt from the last block down, which spares the blocks that move the first rows across the link.
 */
DEVICE Share share_of(const resident_request &r) {
    uint32_t tile_columns = r.column_warps * WARP_COLUMNS, band_rows = r.row_warps * WARP_ROWS;
    uint32_t first = (gridDim.x - 1 - blockIdx.x) * tile_columns, step = gridDim.x * tile_columns;
    return {.column_warps = r.column_warps,
            .row_warps = r.row_warps,
            .bands = (r.rows + band_rows - 1) / band_rows,
            .tiles = (r.n + step - 1 - first) / step,
            .stages = stages_of(r.k, r.type),
            .first_column = first,
            .column_step = step};
}

/* In shared memory: where the requests so far have left the FIFOs. A position counts slots through two turns.
 */
struct Fifos {
    uint64_t a_barriers[2 * A_SLOTS_MAX], b_barriers[2 * B_SLOTS_MAX];
    uint32_t a_position, b_position;
    /* From its position on, the FIFO of B holds this many slots of these weights, which nobody has released.
     */
    uint32_t ahead, column_warps;
    uint64_t b;
};
static __shared__ Fifos fifos;

DEVICE Fifo fifo_from(Fifo fifo, uint32_t position) {
    fifo.advance(position / 2);
    fifo.advance(position - position / 2);
    return fifo;
}

/* B comes first in shared memory, because wgmma reads on past its slot. */
DEVICE Fifo b_fifo(const resident_params &p) {
    return fifo_from({shared_offset(fifos.b_barriers), dynamic_shared(), B_SLOT_BYTES, p.b_slots},
                     fifos.b_position);
}

DEVICE Fifo a_fifo(const resident_params &p) {
    uint32_t start = dynamic_shared() + p.b_slots * B_SLOT_BYTES;
    return fifo_from({shared_offset(fifos.a_barriers), start, A_SLOT_BYTES, p.a_slots}, fifos.a_position);
}

/* The slots ahead that the request cannot use, and first has to release. */
DEVICE uint32_t stale_slots(const resident_request &r) {
    return fifos.b == r.b && fifos.column_warps == r.column_warps ? 0 : fifos.ahead;
}

DEVICE bool weights_stay(const resident_params &p, const Share &share) {
    return share.band_b_slots() <= p.b_slots;
}

/* The slots of B that it reads and releases. */
DEVICE uint32_t streamed_slots(const resident_params &p, const Share &share) {
    return weights_stay(p, share) ? 0 : share.bands * share.band_b_slots();
}

/* One thread calls these two, while no other uses the FIFOs. */
DEVICE void fifos_prepare(const resident_params &p) {
    fifos.a_position = fifos.b_position = fifos.ahead = fifos.column_warps = fifos.b = 0;
    fifo_prepare<A_SLOTS_MAX>(a_fifo(p), 1, MULTIPLY_WARPS);
    fifo_prepare<B_SLOTS_MAX>(b_fifo(p), 32, MULTIPLY_WARPS);
}

DEVICE void fifos_advance(const resident_params &p, const resident_request &r) {
    Share share = share_of(r);
    fifos.a_position = (fifos.a_position + share.bands * share.band_a_slots()) % (2 * p.a_slots);
    fifos.b_position = (fifos.b_position + stale_slots(r) + streamed_slots(p, share)) % (2 * p.b_slots);
    fifos.ahead = min(share.band_b_slots(), p.b_slots);
    fifos.column_warps = r.column_warps;
    fifos.b = r.b;
}

/* A lane's 16 bytes of one row's stage, in a slot of `rows` rows. */
DEVICE uint32_t slot_offset(uint32_t rows, uint32_t row) {
    return lane_id() / ATOM_PIECES * rows * ATOM_ROW_BYTES + atom_offset(row, lane_id() % ATOM_PIECES);
}

/* Calls `fill(fifo, i)` for those of the `count` slots from `start` on that are this warp's, each once it is
 * empty. A slot always has the same warp, which so sees every phase of its barrier. */
template <int WARPS, class Fill>
DEVICE void fifo_feed(const resident_params &p, Fifo start, uint32_t count, uint32_t warp, Fill fill) {
    uint32_t i = (warp - start.index) % WARPS;
#pragma unroll 1
    for (start.advance(i); i < count; i += WARPS, start.advance(WARPS)) {
        slot_await(p, start.empty(), start.parity ^ 1);
        fill(start, i);
    }
}

DEVICE void feed_weights(const resident_params &p, const resident_request &r, uint32_t warp) {
    Share share = share_of(r);
    uint32_t row_bytes = row_bytes_of(r.k, r.type), fed = fifos.ahead - stale_slots(r);
    uint32_t count = streamed_slots(p, share) + min(share.band_b_slots(), p.b_slots) - fed;
    Fifo start = b_fifo(p);
    start.advance(fifos.ahead);
    fifo_feed<B_FEED_WARPS>(p, start, count, warp, [&](Fifo slot, uint32_t i) {
        uint32_t step = (fed + i) / share.column_warps, tile = step / share.stages % share.tiles;
        uint64_t column =
            share.first_column + tile * share.column_step + (fed + i) % share.column_warps * WARP_COLUMNS;
        uint32_t along = step % share.stages * STAGE_ROW_BYTES + lane_id() * 16;
        bool present = along < row_bytes;
        uint64_t from = r.b + column * row_bytes + (present ? along : 0);
#pragma unroll
        for (uint32_t row = 0; row < WARP_COLUMNS; row++, from += row_bytes)
            copy_async(slot.data() + slot_offset(WARP_COLUMNS, row), from, present);
        barrier_arrive_after_copies(slot.full());
    });
}

/* Rows beyond the request's last keep whatever their place held, and their results are dropped. */
DEVICE void feed_rows(const resident_params &p, const resident_request &r, uint32_t warp) {
    Share share = share_of(r);
    uint32_t row_bytes = share.stages * STAGE_ROW_BYTES;
    fifo_feed<A_FEED_WARPS>(
        p, a_fifo(p), share.bands * share.band_a_slots(), warp, [&](Fifo slot, uint32_t i) {
            uint32_t first = (i / share.band_a_slots() * share.row_warps + i % share.row_warps) * WARP_ROWS;
            uint32_t along = i / share.row_warps % share.stages * STAGE_ROW_BYTES + lane_id() * 16;
            uint32_t rows = r.rows - min(first, r.rows);
            uint4 pieces[WARP_ROWS];
            pieces_await(p, relayed_rows(p, r.half) + first * row_bytes + along, row_bytes, rows, pieces);
#pragma unroll
            for (uint32_t row = 0; row < WARP_ROWS; row++)
                if (row < rows)
                    *shared_at<uint4>(slot.data() + slot_offset(WARP_ROWS, row)) = pieces[row];
            if (share.row_warps == 1)
                fence_for_wgmma();
            __syncwarp();
            barrier_arrive_if(lane_id() == 0, slot.full());
        });
}

/* The resident kernel's arithmetic. A warp takes 8 rows × 16 columns through all of K, applies the epilogue,
 * and leaves the results in device memory. */
#pragma once

#include "kernels/cuda/finish.cuh"
#include "kernels/cuda/resident_feed.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr uint32_t A_ATOM_BYTES = WARP_ROWS * ATOM_ROW_BYTES, B_ATOM_BYTES = WARP_COLUMNS * ATOM_ROW_BYTES;
static_assert(STAGE_ATOMS == F32_CHAIN_ATOMS, "a stage of f32 is one chain");

/* A warp's way through both FIFOs. A slot is empty after MULTIPLY_WARPS arrivals, however many warps read it,
 * so each of them arrives with as many lanes as make up that number. */
struct Reader {
    Fifo a, b;
    uint32_t a_step, b_step;
    bool releases_a, releases_b; /* in this lane */

    __device__ void advance(uint32_t stages = 1) {
        a.advance(stages * a_step);
        b.advance(stages * b_step);
    }
    __device__ bool is_filled() const {
        return barrier_test(a.full(), a.parity) & barrier_test(b.full(), b.parity);
    }
    __device__ void await(const resident_params &p) const {
        slot_await(p, b.full(), b.parity);
        slot_await(p, a.full(), a.parity);
    }
    __device__ void release() const {
        barrier_arrive_if(releases_a, a.empty());
        barrier_arrive_if(releases_b, b.empty());
    }
};

/* Each step waits for the one before, so the time is the chain's length unless something else holds the warp
 * up, as every branch does. The loads therefore run one atom ahead, the FIFOs are tended between the steps,
 * and the inner loop goes on for as long as the next stage is already there. */
template <bool BF16>
DEVICE void multiply_narrow(const resident_params &p, Reader &reader, uint32_t stages, float (&c)[1][4]) {
    static_assert(STAGE_ATOMS == 4, "the inner loop is one stage");
#pragma unroll 1
    while (stages > 0) {
        Atom<1> even, odd;
        reader.await(p);
        atom_load(even, reader.a.data(), reader.b.data());
        bool goes_on;
#pragma unroll 1
        do {
            Reader stage = reader;
            uint32_t a = stage.a.data(), b = stage.b.data();
            atom_load(odd, a + A_ATOM_BYTES, b + B_ATOM_BYTES);
            atom_multiply<BF16>(c, even);
            reader.advance();
            atom_load(even, a + 2 * A_ATOM_BYTES, b + 2 * B_ATOM_BYTES);
            bool is_filled = reader.is_filled();
            atom_multiply<BF16>(c, odd);
            atom_load(odd, a + 3 * A_ATOM_BYTES, b + 3 * B_ATOM_BYTES);
            goes_on = __all_sync(WHOLE_WARP, is_filled & (--stages > 0));
            atom_multiply<BF16>(c, even);
            atom_load(even, reader.a.data(), reader.b.data()); /* unused unless it goes on */
            stage.release();
            atom_multiply<BF16>(c, odd);
        } while (goes_on);
    }
}

/* A step of wgmma takes 19 cycles where one of mma.sync takes 24, but it needs all four warps. So it serves
 * where one warp would work alone, on weights that stay. The other three multiply whatever follows the slot
 * of B, and their results are dropped. */
DEVICE bool takes_wgmma(const resident_params &p, const resident_request &r, const Share &share) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    return __all_sync(WHOLE_WARP, r.type != VALUES_F32 && share.column_warps * share.row_warps == 1 &&
                                      share.tiles == 1 && share.bands == 1 && weights_stay(p, share));
#else
    return false;
#endif
}

/* One stage's instructions stay in flight while the next one's are issued, so stages are released one late.
 */
template <bool BF16>
DEVICE void multiply_in_warpgroup(const resident_params &p, Fifo a, Fifo b, uint32_t stages, float (&c)[4]) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Fifo weights = b;
#pragma unroll 1
    for (uint32_t stage = 0; stage < stages; stage++, weights.advance())
        slot_await(p, weights.full(), weights.parity);
    fence_for_wgmma();
    a.barriers = in_register(a.barriers);
    uint32_t earlier = 0;
    bool is_filled = false;
    wgmma_pin(c);
#pragma unroll 1
    for (; stages > 0; stages--, b.advance()) {
        if (!is_filled)
            slot_await(p, a.full(), a.parity);
        uint32_t rows = a.data() / 16, own = a.empty();
        a.advance();
        wgmma_atoms<BF16, WARP_ROWS, STAGE_ATOMS>(
            c, {rows, A_ATOM_BYTES / 16}, {b.data() / 16, B_ATOM_BYTES / 16},
            [&] { is_filled = __all_sync(WHOLE_WARP, barrier_test(a.full(), a.parity)); });
        wgmma_wait<1>();
        barrier_arrive_if(earlier != 0 && lane_id() == 0, earlier);
        earlier = own;
    }
    wgmma_wait<0>();
    wgmma_pin(c);
    barrier_arrive_if(lane_id() == 0, earlier);
#endif
}

DEVICE void multiply_f32(const resident_params &p, Reader &reader, uint32_t stages, float (&c)[4]) {
#pragma unroll 1
    for (; stages > 0; stages--, reader.advance()) {
        float chains[4] = {};
        reader.await(p);
#pragma unroll 1
        for (uint32_t atom = 0; atom < STAGE_ATOMS; atom++) {
            uint32_t a = reader.a.data() + atom * A_ATOM_BYTES, b = reader.b.data() + atom * B_ATOM_BYTES;
#pragma unroll
            for (uint32_t piece = 0; piece < ATOM_PIECES; piece++)
#pragma unroll
                for (int i = 0; i < 4; i++)
                    chains[i] = multiply_piece(chains[i], piece_at(a, accumulator_row(i), piece),
                                               piece_at(b, accumulator_column(i), piece));
        }
        __syncwarp();
        reader.release();
#pragma unroll
        for (int i = 0; i < 4; i++)
            c[i] += chains[i];
    }
}

/* One row needs only a lane for each column, so the halves of the warp take the stages in turn, and a lane
 * takes CHAINS of them side by side. */
template <int CHAINS>
DEVICE void multiply_f32_row(const resident_params &p, Reader &reader, uint32_t stages, float (&c)[4]) {
    uint32_t column = lane_id() % WARP_COLUMNS, half = lane_id() / WARP_COLUMNS;
    float sum = 0;
#pragma unroll 1
    for (uint32_t count; stages > 0; stages -= count) {
        count = min(stages, 2 * CHAINS);
        Reader own[CHAINS];
#pragma unroll
        for (int j = 0; j < CHAINS; j++) {
            own[j] = reader;
            own[j].advance(min(2 * j + half, count - 1));
        }
        spin_until(p, [&] { return own[0].is_filled() & (CHAINS == 1 || own[CHAINS - 1].is_filled()); });
        float chains[CHAINS] = {};
#pragma unroll
        for (uint32_t i = 0; i < STAGE_ATOMS * ATOM_PIECES; i++) {
            uint32_t atom = i / ATOM_PIECES, piece = i % ATOM_PIECES;
#pragma unroll
            for (int j = 0; j < CHAINS; j++) {
                /* With piece_at, the compiler would hold every offset in a register, and load nothing ahead.
                 */
                uint32_t b = (own[j].b.data() + atom_offset(column, 0)) ^ piece * 16;
                chains[j] =
                    multiply_piece(chains[j], piece_at(own[j].a.data() + atom * A_ATOM_BYTES, 0, piece),
                                   *shared_at<float4>(b + atom * B_ATOM_BYTES));
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < 2 * CHAINS; i++) {
            float chain = __shfl_sync(WHOLE_WARP, chains[i / 2], i % 2 * WARP_COLUMNS + column);
            if (i < count) {
                sum += chain;
                reader.release();
                reader.advance();
            }
        }
    }
    c[0] = __shfl_sync(WHOLE_WARP, sum, accumulator_column(0));
    c[2] = __shfl_sync(WHOLE_WARP, sum, accumulator_column(2));
}

/* The epilogue runs here, on every SM, rather than on the few that collect. Columns of padding get a value
 * too, because collectors wait for four at a time. */
DEVICE void results_hand_over(const resident_params &p, const resident_request &r, uint32_t first_row,
                              uint32_t first_column, const float (&c)[4], const int (&shifts)[2]) {
    first_row += accumulator_row(0);
    first_column += accumulator_column(0);
    asm volatile(""
                 : "+r"(first_row), "+r"(first_column)); /* or their sums hold registers through the chain */
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t row = first_row + i % 2, n = first_column + i / 2 * 8;
        if (row >= r.rows || n >= (r.n + 3) / 4 * 4 || abandoned)
            continue;
        float x = product_of(c[i], shifts[i % 2], r.normalize);
        if (n < r.n)
            x = matmuld_epilogue(x, static_cast<int>(n), at<const float>(r.vectors) + n * r.vector_count);
        __stcg(at<float>(p.results + row * result_row_bytes(r.n)) + n, canonical(x));
    }
}

/* The shifts of the lane's two rows. Nobody waits for a warp that has only padding, so it must not look: its
 * shifts may have been cleared. */
DEVICE void shifts_await(const resident_params &p, const resident_request &r, uint32_t first_row,
                         uint32_t first_column, int (&shifts)[2]) {
    if (!r.has_shifts || first_column >= r.n)
        return;
    uint32_t row = first_row + lane_id() % WARP_ROWS, twice = 0;
    spin_until(p, [&] {
        if (row < r.rows)
            twice = *at<volatile uint32_t>(relayed_shifts(p, r.half) + 4 * row);
        return twice != RESIDENT_EMPTY;
    });
    for (int i = 0; i < 2; i++)
        shifts[i] = __shfl_sync(WHOLE_WARP, static_cast<int>(twice) / 2, accumulator_row(i));
}

DEVICE void multiply(const resident_params &p, const resident_request &r, uint32_t warp) {
    Share share = share_of(r);
    Fifo rows = a_fifo(p), b = b_fifo(p);
#pragma unroll 1
    for (uint32_t stale = stale_slots(r); stale > 0; stale--, b.advance()) {
        slot_await(p, b.full(), b.parity);
        barrier_arrive_if(lane_id() == 0, b.empty());
    }
    if (takes_wgmma(p, r, share)) {
        float c[4] = {};
        int shifts[2] = {};
        if (warp == 0)
            shifts_await(p, r, 0, share.first_column, shifts);
        if (r.type == VALUES_BF16)
            multiply_in_warpgroup<true>(p, rows, b, share.stages, c);
        else
            multiply_in_warpgroup<false>(p, rows, b, share.stages, c);
        if (warp == 0)
            results_hand_over(p, r, 0, share.first_column, c, shifts);
        return;
    }
    uint32_t column_warp = warp % share.column_warps, row_warp = warp / share.column_warps;
    if (row_warp >= share.row_warps || share.tiles == 0)
        return;
    rows.advance(row_warp);
    b.advance(column_warp);
    uint32_t first_column = share.first_column + column_warp * WARP_COLUMNS;
    bool stays = weights_stay(p, share);
    Reader reader = {.a = rows,
                     .b = b,
                     .a_step = share.row_warps,
                     .b_step = share.column_warps,
                     .releases_a = lane_id() * share.column_warps < MULTIPLY_WARPS,
                     .releases_b = lane_id() * share.row_warps < MULTIPLY_WARPS && !stays};
#pragma unroll 1
    for (uint32_t band = 0; band < share.bands; band++) {
        uint32_t row = (band * share.row_warps + row_warp) * WARP_ROWS;
        int shifts[2] = {};
        shifts_await(p, r, row, first_column, shifts);
        if (stays)
            reader.b = b;
#pragma unroll 1
        for (uint32_t tile = 0; tile < share.tiles; tile++) {
            float c[1][4] = {};
            if (r.type == VALUES_F16)
                multiply_narrow<false>(p, reader, share.stages, c);
            else if (r.type == VALUES_BF16)
                multiply_narrow<true>(p, reader, share.stages, c);
            else if (r.rows == 1 && share.column_warps == 1) /* whose FIFO has room for more stages */
                multiply_f32_row<2>(p, reader, share.stages, c[0]);
            else if (r.rows == 1)
                multiply_f32_row<1>(p, reader, share.stages, c[0]);
            else
                multiply_f32(p, reader, share.stages, c[0]);
            results_hand_over(p, r, row, first_column + tile * share.column_step, c[0], shifts);
        }
    }
}

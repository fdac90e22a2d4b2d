/* The resident kernel's arithmetic. A block's warpgroup holds its columns of B in shared memory, and one more
 * warp feeds it the relayed rows, 8, 16 or 32 at a time. wgmma always takes 64 columns: where a block has
 * fewer, the rest are whatever follows in shared memory, and their results are ignored. */
#pragma once

#include "kernels/cuda/feed.cuh"
#include "kernels/cuda/finish.cuh"
#include "kernels/cuda/resident_post.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr uint32_t BAND_ROWS = 32;
constexpr uint32_t SLOT_STAGES = RESIDENT_SLOT_BYTES / GROUP_STAGE_BYTES; /* shared between a band's groups */
static_assert(RESIDENT_K_STAGES_MAX <= 32, "a warp watches one group's stages in one instruction");

/* In shared memory come the block's columns of B, the ring, and then its columns' vectors. */
DEVICE uint32_t ring_start(const resident_params &p) {
    return dynamic_shared() + p.block_columns * p.k_stages * STAGE_K * 2;
}

DEVICE uint32_t own_columns(const resident_params &p) {
    return min(p.block_columns, p.columns - min(p.columns, blockIdx.x * p.block_columns));
}

DEVICE float *own_vectors(const resident_params &p) {
    return static_cast<float *>(
        __cvta_shared_to_generic(ring_start(p) + RESIDENT_SLOTS * RESIDENT_SLOT_BYTES));
}

/* The groups of 8 rows in the band that starts `rows_left` from the end. */
DEVICE uint32_t band_groups(uint32_t rows_left) {
    return rows_left <= 8 ? 1 : rows_left <= 16 ? 2 : 4;
}

DEVICE void weights_load(const resident_params &p, uint32_t warp) {
    for (uint32_t column = warp; column < own_columns(p); column += 4) {
        uint64_t from = p.b + 2ULL * p.pitch * (blockIdx.x * p.block_columns + column);
        uint32_t to = dynamic_shared() + stage_offset(p.block_columns, column);
        for (uint32_t k = lane_id() * 8; k < p.k_stages * STAGE_K;
             k += STAGE_K, to += p.block_columns * STAGE_K * 2)
            copy_async(to, from + (k < p.pitch ? 2 * k : 0), k < p.pitch);
    }
    copies_commit();
    uint32_t count = p.finish.vector_count, first = blockIdx.x * p.block_columns * count;
    for (uint32_t i = threadIdx.x; i < p.block_columns * count && first + i < p.finish.columns * count;
         i += 128)
        own_vectors(p)[i] = at<float>(p.finish.vectors)[first + i];
    copies_wait<0>();
    fence_for_async_reads();
    sync_some(WORKER_BARRIER, 128);
}

DEVICE bool band_await(const resident_params &p, const Post &post, uint32_t first_group, uint32_t groups) {
    auto *arrived = at<resident_board>(p.board)->arrived + first_group;
    uint32_t stage = min(lane_id(), p.k_stages - 1);
    uint64_t sequence = post.sequence();
    for (uint32_t group = 0; group < groups; group++)
        if (!spin_until(p, [&] { return load_acquire(&arrived[group][stage]) == sequence; }))
            return false;
    fence_for_async_reads();
    return true;
}

/* If the rows do not come, it sets `abandoned` and feeds stale ones, so that the workers are not left
 * waiting. */
DEVICE void feed(const resident_params &p, const Post &post, Ring &ring, volatile bool &abandoned) {
    for (uint32_t row = 0; row < post.rows() && own_columns(p) > 0; row += BAND_ROWS) {
        uint32_t groups = band_groups(post.rows() - row), step = SLOT_STAGES / groups;
        uint32_t present = min(groups, (post.rows() - row + 7) / 8);
        if (!abandoned && !band_await(p, post, row / 8, present))
            abandoned = true;
        for (uint32_t column = 0; column < own_columns(p); column += 64) {
            for (uint32_t stage = 0; stage < p.k_stages; stage += step, ring.advance()) {
                uint32_t bytes = min(step, p.k_stages - stage) * GROUP_STAGE_BYTES;
                barrier_wait(ring.empty(), ring.parity ^ 1);
                if (elect_one()) {
                    barrier_expect(ring.full(), present * bytes);
                    for (uint32_t group = 0; group < present; group++)
                        bulk_load(ring.data() + group * step * GROUP_STAGE_BYTES,
                                  relayed_stage(p, row / 8 + group, stage), bytes, ring.full());
                }
                __syncwarp();
            }
        }
    }
}

template <bool BF16, int ROWS>
DEVICE void band_accumulate(const resident_params &p, Ring &ring, uint32_t column, float (&c)[ROWS / 2]) {
    constexpr uint32_t STEP = SLOT_STAGES / (ROWS / 8);
    uint32_t b = wgmma_start(dynamic_shared() + column * ATOM_ROW_BYTES),
             b_atom = p.block_columns * ATOM_ROW_BYTES / 16;
    uint32_t earlier = 0;
    wgmma_pin(c);
#pragma unroll 1
    for (uint32_t stage = 0; stage < p.k_stages; ring.advance()) {
        uint32_t a = wgmma_start(ring.data()), end = min(stage + STEP, p.k_stages);
        barrier_wait(ring.full(), ring.parity);
#pragma unroll 1
        for (; stage < end; stage++, a += GROUP_STAGE_BYTES / 16, b += STAGE_ATOMS * b_atom)
            wgmma_atoms<BF16, ROWS, STAGE_ATOMS>(c, {a, GROUP_ATOM_BYTES / 16, STEP * GROUP_STAGE_BYTES},
                                                 {b, b_atom}, [] {});
        wgmma_wait<1>();
        barrier_arrive_if(earlier != 0 && lane_id() == 0, earlier);
        earlier = ring.empty();
    }
    wgmma_wait<0>();
    wgmma_pin(c);
    barrier_arrive_if(lane_id() == 0, earlier);
}

template <int COUNT> DEVICE void band_stage(float *tile, const float (&c)[COUNT]) {
    sync_some(WORKER_BARRIER, 128);
#pragma unroll
    for (int i = 0; i < COUNT; i += 4)
        accumulators_store(tile + 2 * i * TILE_PITCH<64> + threadIdx.x / 32 * 16, TILE_PITCH<64>, c + i);
    sync_some(WORKER_BARRIER, 128);
}

template <int ROWS>
DEVICE void band_multiply(const resident_params &p, Ring &ring, uint32_t column, float *tile) {
    float c[ROWS / 2] = {};
    if (p.finish.bf16)
        band_accumulate<true, ROWS>(p, ring, column, c);
    else
        band_accumulate<false, ROWS>(p, ring, column, c);
    band_stage(tile, c);
}

/* The epilogue runs here, on every SM, rather than on the few that collect. Eight rows × 16 columns at a
 * time. */
DEVICE void band_hand_over(const resident_params &p, const float *tile, uint32_t first_row, uint32_t rows,
                           uint32_t first_column) {
    uint32_t width = min(64, own_columns(p) - first_column);
    for (uint32_t i = threadIdx.x % 16; i < width; i += 16) {
        uint32_t column = first_column + i, n = blockIdx.x * p.block_columns + column;
        const float *vectors = own_vectors(p) + column * p.finish.vector_count;
#pragma unroll 2
        for (uint32_t row = threadIdx.x / 16; row < rows; row += 8) {
            float x = n < p.finish.columns
                          ? matmuld_epilogue(tile[row * TILE_PITCH<64> + i], static_cast<int>(n), vectors)
                          : 0;
            __stcg(at<float>(result_at(p, first_row + row, n)), canonical(x));
        }
    }
}

DEVICE void work(const resident_params &p, const Post &post, Ring &ring, float *tile,
                 const volatile bool &abandoned) {
    uint32_t rows = __shfl_sync(WHOLE_WARP, post.rows(), 0);
    for (uint32_t row = 0; row < rows; row += BAND_ROWS) {
        for (uint32_t column = 0; column < own_columns(p); column += 64) {
            switch (band_groups(rows - row)) {
            case 1: band_multiply<8>(p, ring, column, tile); break;
            case 2: band_multiply<16>(p, ring, column, tile); break;
            default: band_multiply<32>(p, ring, column, tile);
            }
            if (!abandoned)
                band_hand_over(p, tile, row, min(BAND_ROWS, rows - row), column);
        }
    }
}

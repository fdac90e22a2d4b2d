/* How a request reaches the blocks of the resident kernel, and how they wait. */
#pragma once

#include "kernels/cuda/chain.cuh"

constexpr uint32_t GROUP_ATOM_BYTES = 8 * ATOM_ROW_BYTES, GROUP_STAGE_BYTES = STAGE_ATOMS * GROUP_ATOM_BYTES;
constexpr uint32_t FIRST_LINK_WARP = 5, LINK_BARRIER = 1, WORKER_BARRIER = 2;
constexpr uint64_t UNTAGGED = (1ULL << POST_TAG_SHIFT) - 1;
static_assert(STAGE_K == 32 * 8, "a warp moves one row's stage in one instruction");
static_assert(RESIDENT_THREADS == 32 * (FIRST_LINK_WARP + RESIDENT_LINK_WARPS),
              "workers, feeder, link warps");
static_assert(RESIDENT_ROWS_MAX <= 32 * RESIDENT_LINK_WARPS,
              "the link warps read the table in one instruction");

DEVICE uint64_t load_acquire_system(const uint64_t *from) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

DEVICE uint64_t load_acquire(const uint64_t *from) {
    uint64_t value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

DEVICE void store_release(uint64_t *to, uint64_t value) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

DEVICE void store_release_system(uint64_t *to, uint64_t value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

DEVICE uint4 load_fresh(uint64_t from) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

/* Spins the whole warp until `ready` holds in every lane. False if that took too long. */
template <class Ready> DEVICE bool spin_until(const resident_params &p, Ready ready) {
    uint64_t deadline = 0;
#pragma unroll 1
    for (uint32_t tries = 1; !__all_sync(WHOLE_WARP, ready()); tries++) {
        if (tries % 1024 != 0)
            continue;
        if (deadline == 0)
            deadline = clock_ns() + p.patience_ns;
        if (__any_sync(WHOLE_WARP, clock_ns() > deadline))
            return false;
    }
    return true;
}

DEVICE uint4 empty_words() {
    return make_uint4(RESIDENT_EMPTY, RESIDENT_EMPTY, RESIDENT_EMPTY, RESIDENT_EMPTY);
}

/* Waits until each lane that is `present` has four words that are not RESIDENT_EMPTY. Data that announces
 * itself spares its writer a fence and a flag. */
DEVICE bool words_await(const resident_params &p, uint64_t from, bool present, uint4 &v) {
    return spin_until(p, [&] {
        if (present)
            v = load_fresh(from);
        return max(max(v.x, v.y), max(v.z, v.w)) != RESIDENT_EMPTY;
    });
}

struct Post {
    uint64_t words[POST_WORDS];

    __device__ uint32_t rows() const {
        return words[POST_CONTROL] & 0xffff;
    }
    __device__ bool uses_table() const {
        return (words[POST_CONTROL] & POST_USES_TABLE) != 0;
    }
    __device__ uint32_t lone_half() const {
        return (words[POST_CONTROL] & POST_LONE_HALF) != 0;
    }
    __device__ uint32_t generation() const {
        return words[POST_CONTROL] >> 32;
    }
    __device__ uint64_t sequence() const {
        return words[POST_SEQUENCE];
    }
};

/* One warp waits for a post later than `seen`. Reads of one line of host memory queue behind each other, a
 * round trip each, so only block 0 watches the mailbox, and the others watch its copy on the board. */
DEVICE bool post_await(const resident_params &p, uint64_t seen, Post &post) {
    uint32_t own = lane_id() % POST_WORDS;
    uint64_t word = 0;
    bool arrived = spin_until(p, [&] {
        word = blockIdx.x == 0 ? load_acquire_system(at<resident_mailbox>(p.mailbox)->post + own)
                               : load_acquire(at<resident_board>(p.board)->post + own);
        uint64_t sequence = __shfl_sync(WHOLE_WARP, word, POST_SEQUENCE) & UNTAGGED;
        return sequence > seen && word >> POST_TAG_SHIFT == (sequence & 0xffff);
    });
    if (lane_id() < POST_WORDS)
        post.words[own] = word & UNTAGGED;
    return arrived;
}

DEVICE uint32_t link_thread() {
    return threadIdx.x - 32 * FIRST_LINK_WARP;
}

/* Block 0's link warps copy a post to the board, its table first. */
DEVICE void post_publish(const resident_params &p, const Post &post, resident_row *table) {
    auto *board = at<resident_board>(p.board);
    uint32_t i = link_thread();
    if (post.uses_table()) {
        if (i < post.rows()) {
            uint4 row = __ldcv(reinterpret_cast<const uint4 *>(at<resident_mailbox>(p.mailbox)->table) + i);
            reinterpret_cast<uint4 *>(table)[i] = reinterpret_cast<uint4 *>(board->table)[i] = row;
        }
        sync_some(LINK_BARRIER, 32 * RESIDENT_LINK_WARPS);
        if (i < POST_WORDS)
            __threadfence();
    }
    if (i < POST_WORDS)
        *static_cast<volatile uint64_t *>(board->post + i) = post.words[i] | post.sequence()
                                                                                 << POST_TAG_SHIFT;
}

DEVICE resident_row post_row(const resident_params &p, const Post &post, const resident_row *table,
                             uint32_t row) {
    if (post.uses_table())
        return table[row];
    uint64_t c_row_bytes = p.finish.columns * (post.words[POST_C] & 1 ? 4 : 2);
    return {post.words[POST_A] + 2ULL * p.k * row, post.words[POST_C] + c_row_bytes * row};
}

DEVICE void table_fetch(const resident_params &p, const Post &post, resident_row *table) {
    if (link_thread() < post.rows())
        reinterpret_cast<uint4 *>(table)[link_thread()] =
            __ldcg(reinterpret_cast<const uint4 *>(at<resident_board>(p.board)->table) + link_thread());
    sync_some(LINK_BARRIER, 32 * RESIDENT_LINK_WARPS);
}

/* Where a group of 8 rows is relayed to. It lies there as wgmma wants it in shared memory: atom after atom.
 */
DEVICE uint64_t relayed_stage(const resident_params &p, uint32_t group, uint32_t stage) {
    return p.a + (group * p.k_stages + stage) * GROUP_STAGE_BYTES;
}

/* A lane's 16 bytes of one row's stage, in a tile whose atoms hold `rows` rows. */
DEVICE uint32_t stage_offset(uint32_t rows, uint32_t row) {
    return lane_id() / 8 * rows * ATOM_ROW_BYTES + atom_offset(row, lane_id() % 8);
}

DEVICE uint64_t result_at(const resident_params &p, uint32_t row, uint32_t column) {
    return p.results + 4 * (row * p.columns + column);
}

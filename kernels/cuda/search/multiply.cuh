/* One warp's product of a tile's int8 copy and a block's rounded queries, SCREEN_DEPTH values at a time.
 *
 * Lane 4 g + t ends up with the rows g + 8 r, for r below 4, and with the queries 8 i + 2 t + c, for c
 * below 2. That product is `products[r / 2][4 i + r % 2 × 2 + c]`. */
#pragma once

#include "kernels/cuda/search/rows.cuh"

/* `v` is undefined if `wanted` is 0. */
DEVICE void load_once_if(uint32_t wanted, const char *from, uint4 &v) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; "
                 "@p ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4]; }"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "r"(wanted));
}

/* For each of two chunks, 16 bytes of each of the lane's rows. */
struct Fragments {
    uint4 chunks[2][4];

    /* The first operand of a step of 32 values, for half of the rows. */
    __device__ uint4 operand(int step, int half) const {
        uint4 low = chunks[step / 2][2 * half], high = chunks[step / 2][2 * half + 1];
        return step % 2 == 0 ? make_uint4(low.x, high.x, low.y, high.y)
                             : make_uint4(low.z, high.z, low.w, high.w);
    }
};

/* Reads only the `wanted` rows. What lies past the pitch meets zeros in the queries. */
DEVICE void load_fragments(Fragments &fragments, const char *copy, uint32_t wanted, uint32_t depth,
                           uint32_t copy_pitch) {
    const char *from = copy + (TILE_SLOTS * (sizeof(screen_row) + depth) + lane_id() * 16);
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
        uint32_t own = chunk == 0 || depth + COPY_CHUNK < copy_pitch ? wanted >> lane_id() / 4 : 0;
#pragma unroll
        for (int r = 0; r < 4; r++)
            load_once_if(own & 1 << 8 * r, from + (chunk * TILE_SLOTS + 8 * r) * COPY_CHUNK,
                         fragments.chunks[chunk][r]);
    }
}

/* Starts to bring the same into L2, if all rows are wanted. */
DEVICE void prefetch_values(const char *copy, uint32_t wanted, uint32_t depth, uint32_t copy_pitch) {
    static_assert(TILE_SLOTS * SCREEN_DEPTH == 32 * 128, "a line for each lane");
    uint32_t is_wanted = wanted == ~0U && depth + SCREEN_DEPTH <= copy_pitch;
    const char *line = copy + (TILE_SLOTS * (sizeof(screen_row) + depth) + lane_id() * 128);
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(line),
                 "r"(is_wanted));
}

/* `queries` is the offset in shared memory of these values of the first query. */
template <int QUERIES, bool IS_FIRST>
DEVICE void multiply_in_warp(int32_t (&products)[2][QUERIES / 2], const Fragments &rows, uint32_t queries,
                             uint32_t query_bytes) {
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
#pragma unroll
        for (int i = 0; i < QUERIES / 8; i++) {
            uint4 b = load_matrices(queries + 8 * i * query_bytes + chunk * 512 + lane_id() * 16);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int step = 2 * chunk + j / 2;
                uint4 a = rows.operand(step, j % 2);
                int32_t *c = products[j % 2] + 4 * i;
                if (IS_FIRST && step == 0)
                    c[0] = c[1] = c[2] = c[3] = 0;
                asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                             "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                             : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                             : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(j / 2 ? b.z : b.x),
                               "r"(j / 2 ? b.w : b.y));
            }
        }
    }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int WARPGROUP_QUERIES = 128;
#else
constexpr int WARPGROUP_QUERIES = 0;
#endif

#define FOUR_PRODUCTS(mode, i) mode(c[i]), mode(c[(i) + 1]), mode(c[(i) + 2]), mode(c[(i) + 3])
#define SIXTEEN_PRODUCTS(mode, i)                                                                            \
    FOUR_PRODUCTS(mode, i), FOUR_PRODUCTS(mode, (i) + 4), FOUR_PRODUCTS(mode, (i) + 8),                      \
        FOUR_PRODUCTS(mode, (i) + 12)
#define WGMMA_INT8(mode, adds)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {"                                       \
                 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                    \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "          \
                 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "          \
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"            \
                 "}, {%64, %65, %66, %67}, %68, " #adds ";"                                                  \
                 : SIXTEEN_PRODUCTS(mode, 0), SIXTEEN_PRODUCTS(mode, 16), SIXTEEN_PRODUCTS(mode, 32),        \
                   SIXTEEN_PRODUCTS(mode, 48)                                                                \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor))

/* The same on sm_90a, by four warps in step, which then read the queries only once between them. */
template <bool IS_FIRST>
DEVICE void multiply_in_warpgroup(int32_t (&products)[2][64], const Fragments &rows, uint32_t queries,
                                  uint32_t query_bytes) {
    /* In units of 16 bytes, as is the start: how far blocks lie apart along the queries, and along the
     * values. */
    uint64_t blocks_apart = static_cast<uint64_t>(query_bytes / 2) << 32 | 8 << 16;
    uint4 operands[8];
#pragma unroll
    for (int j = 0; j < 8; j++) {
        uint4 &a = operands[j] = rows.operand(j / 2, j % 2);
        asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
    }
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int j = 0; j < 8; j++) {
        uint64_t descriptor = blocks_apart | (queries / 16 + j / 2 * 16);
        uint4 a = operands[j];
        int32_t *c = products[j % 2];
        if (IS_FIRST && j < 2)
            WGMMA_INT8("=r", 0);
        else
            WGMMA_INT8("+r", 1);
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 128; i++)
        asm volatile("" : "+r"(products[i / 64][i % 64])::"memory");
}

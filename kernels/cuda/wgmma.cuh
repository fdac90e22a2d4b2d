/* wgmma for 64 columns × ROWS rows × 16 of K, with both operands in swizzled shared memory. sm_90a only. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx.cuh"

/* wgmma counts shared memory in units of 16 bytes. The shuffle shows the compiler that the value is uniform.
 */
DEVICE uint32_t wgmma_start(uint32_t offset) {
    return __shfl_sync(WHOLE_WARP, offset / 16 & 0x3fff, 0);
}

/* Atoms with the 128-byte swizzle. They lie `atom_units` apart, and their groups of 8 rows `group_bytes`. */
struct Operand {
    uint32_t start, atom_units, group_bytes = 8 * ATOM_ROW_BYTES;

    __device__ uint64_t descriptor(int step) const {
        return static_cast<uint64_t>(group_bytes / 16) << 32 | 1ULL << 62 |
               (start + step / 4 * atom_units + step % 4 * 2);
    }
};

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving other uses of the accumulators across this point. */
template <int COUNT> DEVICE void wgmma_pin(float (&c)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(c[i])::"memory");
}

// clang-format off
#define WGMMA_HEIGHTS(X) \
    X(8) X(16) X(24) X(32) X(40) X(48) X(56) X(64) X(72) X(80) X(88) X(96) X(104) X(112) X(120) X(128) \
    X(136) X(144) X(152) X(160) X(168) X(176) X(184) X(192) X(200) X(208) X(216) X(224) X(232) X(240) X(248) X(256)
// clang-format on

/* The operand numbers of the accumulators after the first four, for each height. */
#define WGMMA_MORE_8(X)
#define WGMMA_MORE_16(X) WGMMA_MORE_8(X) X(6, 7, 8, 9)
#define WGMMA_MORE_24(X) WGMMA_MORE_16(X) X(10, 11, 12, 13)
#define WGMMA_MORE_32(X) WGMMA_MORE_24(X) X(14, 15, 16, 17)
#define WGMMA_MORE_40(X) WGMMA_MORE_32(X) X(18, 19, 20, 21)
#define WGMMA_MORE_48(X) WGMMA_MORE_40(X) X(22, 23, 24, 25)
#define WGMMA_MORE_56(X) WGMMA_MORE_48(X) X(26, 27, 28, 29)
#define WGMMA_MORE_64(X) WGMMA_MORE_56(X) X(30, 31, 32, 33)
#define WGMMA_MORE_72(X) WGMMA_MORE_64(X) X(34, 35, 36, 37)
#define WGMMA_MORE_80(X) WGMMA_MORE_72(X) X(38, 39, 40, 41)
#define WGMMA_MORE_88(X) WGMMA_MORE_80(X) X(42, 43, 44, 45)
#define WGMMA_MORE_96(X) WGMMA_MORE_88(X) X(46, 47, 48, 49)
#define WGMMA_MORE_104(X) WGMMA_MORE_96(X) X(50, 51, 52, 53)
#define WGMMA_MORE_112(X) WGMMA_MORE_104(X) X(54, 55, 56, 57)
#define WGMMA_MORE_120(X) WGMMA_MORE_112(X) X(58, 59, 60, 61)
#define WGMMA_MORE_128(X) WGMMA_MORE_120(X) X(62, 63, 64, 65)
#define WGMMA_MORE_136(X) WGMMA_MORE_128(X) X(66, 67, 68, 69)
#define WGMMA_MORE_144(X) WGMMA_MORE_136(X) X(70, 71, 72, 73)
#define WGMMA_MORE_152(X) WGMMA_MORE_144(X) X(74, 75, 76, 77)
#define WGMMA_MORE_160(X) WGMMA_MORE_152(X) X(78, 79, 80, 81)
#define WGMMA_MORE_168(X) WGMMA_MORE_160(X) X(82, 83, 84, 85)
#define WGMMA_MORE_176(X) WGMMA_MORE_168(X) X(86, 87, 88, 89)
#define WGMMA_MORE_184(X) WGMMA_MORE_176(X) X(90, 91, 92, 93)
#define WGMMA_MORE_192(X) WGMMA_MORE_184(X) X(94, 95, 96, 97)
#define WGMMA_MORE_200(X) WGMMA_MORE_192(X) X(98, 99, 100, 101)
#define WGMMA_MORE_208(X) WGMMA_MORE_200(X) X(102, 103, 104, 105)
#define WGMMA_MORE_216(X) WGMMA_MORE_208(X) X(106, 107, 108, 109)
#define WGMMA_MORE_224(X) WGMMA_MORE_216(X) X(110, 111, 112, 113)
#define WGMMA_MORE_232(X) WGMMA_MORE_224(X) X(114, 115, 116, 117)
#define WGMMA_MORE_240(X) WGMMA_MORE_232(X) X(118, 119, 120, 121)
#define WGMMA_MORE_248(X) WGMMA_MORE_240(X) X(122, 123, 124, 125)
#define WGMMA_MORE_256(X) WGMMA_MORE_248(X) X(126, 127, 128, 129)

#define WGMMA_NAMES(w, x, y, z) ",%" #w ",%" #x ",%" #y ",%" #z
#define WGMMA_VALUES(w, x, y, z) , "+f"(c[(w)-2]), "+f"(c[(x)-2]), "+f"(c[(y)-2]), "+f"(c[(z)-2])

/* The descriptors are listed as outputs only so that their numbers come first, whatever the height. */
#define WGMMA(rows, type)                                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type                          \
                 " {%2,%3,%4,%5" WGMMA_MORE_##rows(WGMMA_NAMES) "}, %0, %1, 1, 1, 1, 0, 0;"                  \
                 : "+l"(b), "+l"(a)WGMMA_VALUES(2, 3, 4, 5) WGMMA_MORE_##rows(WGMMA_VALUES))

/* One step of the reference order, in the first ROWS / 2 accumulators. */
template <bool BF16, int ROWS, int COUNT> DEVICE void wgmma_step(float (&c)[COUNT], uint64_t a, uint64_t b) {
    static_assert(ROWS % 8 == 0 && ROWS <= 2 * COUNT, "a height that the instruction has");
#define HEIGHT(rows)                                                                                         \
    if constexpr (ROWS == (rows) && BF16)                                                                    \
        WGMMA(rows, "bf16");                                                                                 \
    else if constexpr (ROWS == (rows))                                                                       \
        WGMMA(rows, "f16");
    WGMMA_HEIGHTS(HEIGHT)
#undef HEIGHT
}

/* Issues and commits the steps of ATOMS atoms, and calls `meanwhile` before the last two. */
template <bool BF16, int ROWS, int ATOMS, int COUNT, class Meanwhile>
DEVICE void wgmma_atoms(float (&c)[COUNT], Operand a, Operand b, Meanwhile meanwhile) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4 * ATOMS; step++) {
        if (step == 4 * ATOMS - 2)
            meanwhile();
        wgmma_step<BF16, ROWS>(c, a.descriptor(step), b.descriptor(step));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

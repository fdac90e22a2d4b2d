/* wgmma for 64 columns × ROWS rows × 16 of K, with both operands in swizzled shared memory. sm_90a only. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx.cuh"

/* wgmma counts shared memory in units of 16 bytes. The shuffle shows the compiler that the value is uniform.
 */
DEVICE uint32_t wgmma_start(uint32_t offset) {
    return __shfl_sync(WHOLE_WARP, offset / 16 & 0x3fff, 0);
}

/* Describes an atom with the 128-byte swizzle, whose groups of 8 rows lie `group_bytes` apart. */
DEVICE uint64_t wgmma_operand(uint32_t start, uint32_t group_bytes = 8 * ATOM_ROW_BYTES) {
    return static_cast<uint64_t>(group_bytes / 16) << 32 | 1ULL << 62 | start;
}

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving other uses of the accumulators across this point. */
template <int COUNT> DEVICE void wgmma_pin(float (&c)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(c[i])::"memory");
}

#define WGMMA_NAMES_8 "%2,%3,%4,%5"
#define WGMMA_NAMES_16 WGMMA_NAMES_8 ",%6,%7,%8,%9"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ",%10,%11,%12,%13,%14,%15,%16,%17"
#define WGMMA_NAMES_48 WGMMA_NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25"
#define WGMMA_NAMES_64 WGMMA_NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define WGMMA_NAMES_128                                                                                      \
    WGMMA_NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"                        \
                   ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define WGMMA_NAMES_256                                                                                      \
    WGMMA_NAMES_128 ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"                       \
                    ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"                       \
                    ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113"         \
                    ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"

#define WGMMA_VALUES_8(i) "+f"(c[i]), "+f"(c[(i) + 1]), "+f"(c[(i) + 2]), "+f"(c[(i) + 3])
#define WGMMA_VALUES_16(i) WGMMA_VALUES_8(i), WGMMA_VALUES_8(i + 4)
#define WGMMA_VALUES_32(i) WGMMA_VALUES_16(i), WGMMA_VALUES_16(i + 8)
#define WGMMA_VALUES_48(i) WGMMA_VALUES_32(i), WGMMA_VALUES_16(i + 16)
#define WGMMA_VALUES_64(i) WGMMA_VALUES_32(i), WGMMA_VALUES_32(i + 16)
#define WGMMA_VALUES_128(i) WGMMA_VALUES_64(i), WGMMA_VALUES_64(i + 32)
#define WGMMA_VALUES_256(i) WGMMA_VALUES_128(i), WGMMA_VALUES_128(i + 64)

/* The operands are listed as outputs only so that their numbers come first, whatever the tile's size. */
#define WGMMA(rows, type)                                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type " {" WGMMA_NAMES_##rows  \
                 "}, %0, %1, 1, 1, 1, 0, 0;"                                                                 \
                 : "+l"(b), "+l"(a), WGMMA_VALUES_##rows(0))

#define WGMMA_STEP(rows)                                                                                     \
    template <bool BF16> DEVICE void wgmma_step(float(&c)[(rows) / 2], uint64_t a, uint64_t b) {             \
        if constexpr (BF16)                                                                                  \
            WGMMA(rows, "bf16");                                                                             \
        else                                                                                                 \
            WGMMA(rows, "f16");                                                                              \
    }
WGMMA_STEP(8)
WGMMA_STEP(16)
WGMMA_STEP(32)
WGMMA_STEP(48)
WGMMA_STEP(64)
WGMMA_STEP(128)
WGMMA_STEP(256)

/* Issues and commits the steps of ATOMS atoms, which lie `a_atom` and `b_atom` units apart. */
template <bool BF16, int ATOMS, int COUNT>
DEVICE void wgmma_atoms(float (&c)[COUNT], uint32_t a, uint32_t a_atom, uint32_t b, uint32_t b_atom,
                        uint32_t a_group_bytes = 8 * ATOM_ROW_BYTES) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4 * ATOMS; step++)
        wgmma_step<BF16>(c, wgmma_operand(a + step / 4 * a_atom + step % 4 * 2, a_group_bytes),
                         wgmma_operand(b + step / 4 * b_atom + step % 4 * 2));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* The PTX instructions that the kernels use, each under a name. Shared memory is addressed by 32-bit offset.
 */
#pragma once

#include <stdint.h>

#define DEVICE static __device__ __forceinline__

constexpr unsigned WHOLE_WARP = 0xffffffff;

template <class T> DEVICE T *at(uint64_t address) {
    return reinterpret_cast<T *>(address);
}

DEVICE uint32_t lane_id() {
    return threadIdx.x % 32;
}

/* By way of a shuffle, which tells the compiler that the whole warp takes the same branches. */
DEVICE uint32_t warp_id() {
    return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
}

/* Hides where a value came from. The compiler would rather read a parameter or work out an address again in
 * every turn of a loop than keep it, and a lone warp has nothing to hide that wait behind. */
DEVICE uint32_t in_register(uint32_t value) {
    return __shfl_sync(WHOLE_WARP, value + threadIdx.x % 32, 0);
}

DEVICE uint32_t shared_offset(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* The block's dynamic shared memory, at the alignment that swizzled tiles need. Launchers add 1024 bytes. */
DEVICE uint32_t dynamic_shared() {
    extern __shared__ uint8_t dynamic[];
    return (shared_offset(dynamic) + 1023) & ~1023U;
}

template <class T> DEVICE T *shared_at(uint32_t offset) {
    return static_cast<T *>(__cvta_shared_to_generic(offset));
}

/* It wraps, so only differences mean anything. */
DEVICE uint32_t clock_ns() {
    uint32_t now;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
    return now;
}

DEVICE void sync_some(uint32_t barrier, uint32_t threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/* Counts towards a barrier without waiting for it. */
DEVICE void arrive_some(uint32_t barrier, uint32_t threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/* True if `holds` does in all of the threads. The vote shows the compiler that a branch on it keeps the warp
 * together, without which wgmma's descriptors would leave the uniform registers. */
DEVICE bool sync_some_and(uint32_t barrier, uint32_t threads, bool holds) {
    uint32_t all = holds;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
        : "+r"(all)
        : "r"(barrier), "r"(threads)
        : "memory");
    return __all_sync(WHOLE_WARP, all);
}

/* Predicated rather than branched around, so that the loads of several stores overlap. */
DEVICE void store_if(bool wanted, uint64_t to, uint4 v) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1,%2,%3,%4}; }" ::"l"(to),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(static_cast<uint32_t>(wanted)));
}

DEVICE uint4 load_matrices(uint32_t from) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
    return v;
}

/* One step of the reference order: 16 more products into each of 16 columns × 8 rows of accumulators. */
template <bool BF16> DEVICE void multiply_step(float (&c)[4], uint4 weights, uint32_t a0, uint32_t a1) {
#define MMA(type)                                                                                            \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                              \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                     \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                            \
                 : "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), "r"(a0), "r"(a1))
    if constexpr (BF16)
        MMA("bf16");
    else
        MMA("f16");
#undef MMA
}

/* Rounds two values to nearest even. A NaN comes out as 0x7fff. */
DEVICE uint32_t narrow_pair(float low, float high, bool bf16) {
    uint32_t pair;
    if (bf16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float widen(uint16_t half, bool bf16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return bf16 ? __uint_as_float(static_cast<uint32_t>(half) << 16) : value;
}

/* Copies 16 bytes in the background by way of L2, or writes zeros if `present` is false. */
DEVICE void copy_async(uint32_t to, uint64_t from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

DEVICE void copies_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> DEVICE void copies_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Orders ordinary accesses to shared memory before wgmma's, on the cards that have it. */
DEVICE void fence_for_wgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* A kernel may be launched while the one before it still runs. These two mark the hand-over. */
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

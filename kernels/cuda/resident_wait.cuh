/* How the warps of the resident kernel wait: for a request, for another block's data, and for a slot.
 *
 * A wait that outlasts `patience_ns` sets `abandoned`. From then on the block waits for nothing, hands on
 * nothing, and leaves at the end of the request. */
#pragma once

#include <stddef.h>

#include "kernels/cuda/fifo.cuh"
#include "kernels/cuda/resident_params.h"

static __shared__ volatile bool abandoned;

/* Spins the whole warp until `ready` holds in every lane. */
template <class Ready> DEVICE void spin_until(const resident_params &p, Ready ready) {
    constexpr uint32_t UNTIMED_TRIES = 256;
    uint32_t began_ns = 0;
#pragma unroll 1
    for (uint32_t tries = 0; !__all_sync(WHOLE_WARP, ready()); tries++) {
        if (tries % UNTIMED_TRIES != 0)
            continue;
        if (tries == UNTIMED_TRIES)
            began_ns = clock_ns();
        if (tries > UNTIMED_TRIES && clock_ns() - began_ns > p.patience_ns)
            abandoned = true;
        if (__any_sync(WHOLE_WARP, abandoned))
            return;
    }
}

DEVICE void slot_await(const resident_params &p, uint32_t barrier, uint32_t parity) {
    spin_until(p, [&] { return barrier_passed(barrier, parity); });
}

DEVICE uint4 load_fresh(uint64_t from) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

/* Loads a lane's first `count` pieces, `step_bytes` apart, until none holds a RESIDENT_EMPTY. */
template <int PIECES>
DEVICE void pieces_await(const resident_params &p, uint64_t from, uint32_t step_bytes, uint32_t count,
                         uint4 (&pieces)[PIECES]) {
#pragma unroll
    for (uint4 &piece : pieces)
        piece = {};
    spin_until(p, [&] {
#pragma unroll
        for (uint32_t i = 0; i < PIECES; i++)
            if (i < count)
                pieces[i] = load_fresh(from + i * step_bytes);
        uint32_t most = 0;
#pragma unroll
        for (uint4 v : pieces)
            most = max(most, max(max(v.x, v.y), max(v.z, v.w)));
        return most != RESIDENT_EMPTY;
    });
}

DEVICE uint64_t relayed_shifts(const resident_params &p, uint32_t half) {
    return p.relayed + half * RELAYED_HALF_BYTES;
}

DEVICE uint64_t relayed_rows(const resident_params &p, uint32_t half) {
    return relayed_shifts(p, half) + RELAYED_SHIFTS_BYTES;
}

DEVICE void piece_clear(uint64_t piece) {
    __stcg(at<uint4>(piece), make_uint4(RESIDENT_EMPTY, RESIDENT_EMPTY, RESIDENT_EMPTY, RESIDENT_EMPTY));
}

DEVICE void table_copy(const resident_params &p, uint32_t rows) {
    constexpr uint32_t TABLE_AT = offsetof(resident_mailbox, table);
#pragma unroll 1
    for (uint32_t i = 16 * lane_id(); i < rows * sizeof(row_entry); i += 1024) {
        uint4 low = __ldcv(at<uint4>(p.mailbox + TABLE_AT + i)), high = {};
        if (i + 512 < rows * sizeof(row_entry))
            high = __ldcv(at<uint4>(p.mailbox + TABLE_AT + i + 512));
        __stcg(at<uint4>(p.copy + TABLE_AT + i), low);
        __stcg(at<uint4>(p.copy + TABLE_AT + i + 512), high);
    }
    __syncwarp();
    __threadfence();
}

/* One warp waits for a request later than `sequence`, and replaces both. False if the kernel must leave.
 * Reads of one line of host memory queue behind each other, a round trip each, so only block 0 reads the
 * mailbox, and the others its copy. The acquire orders the loads of the request's rows and table after it. */
DEVICE bool request_await(const resident_params &p, resident_request &request, uint32_t &sequence) {
    uint32_t own = lane_id() % POST_WORDS, seen = sequence;
    uint64_t *copy = at<resident_mailbox>(p.copy)->post + own, word = 0;
    const uint64_t *from = blockIdx.x == 0 ? at<resident_mailbox>(p.mailbox)->post + own : copy;
    spin_until(p, [&] {
        asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
        uint32_t number = word >> 32;
        return (number == __shfl_sync(WHOLE_WARP, number, 0)) & (static_cast<int32_t>(number - seen) > 0);
    });
    if (abandoned)
        return false;
    if (lane_id() < POST_WORDS)
        reinterpret_cast<uint32_t *>(&request)[own] = static_cast<uint32_t>(word);
    if (lane_id() == 0)
        sequence = word >> 32;
    __syncwarp();
    if (blockIdx.x == 0 && request.uses_table)
        table_copy(p, request.rows);
    if (blockIdx.x == 0 && lane_id() < POST_WORDS)
        *static_cast<volatile uint64_t *>(copy) = word;
    return request.generation == p.generation;
}

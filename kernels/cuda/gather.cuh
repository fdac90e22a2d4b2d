/* Brings a batch's rows, from wherever each lies, into one padded block of the matrix's dtype on the device.
 * Block (row, y) takes every gridDim.y-th stretch of GATHER_BLOCK_K values. */
#pragma once

#include "kernels/cuda/rows.cuh"

/* Eight values from `k` on, with zeros beyond K. */
DEVICE void gather_read(const gather_params &p, const row_entry &entry, uint32_t k, float (&x)[8]) {
    uint64_t from = entry.a + k * (entry.a_is_f32 ? 4 : 2);
    if (k + 8 > p.k || from % 16 != 0) {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++) {
            x[i] = 0;
            if (k + i < p.k)
                x[i] = entry.a_is_f32 ? at<float>(from)[i] : widen(at<uint16_t>(from)[i], p.bf16);
        }
    } else if (entry.a_is_f32) {
        float4 low = at<float4>(from)[0], high = at<float4>(from)[1];
        x[0] = low.x, x[1] = low.y, x[2] = low.z, x[3] = low.w;
        x[4] = high.x, x[5] = high.y, x[6] = high.z, x[7] = high.w;
    } else {
        uint4 packed = *at<uint4>(from);
        uint32_t pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[i] = widen(static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)), p.bf16);
    }
}

/* One over the row's length, in an order fixed by K. Squares are summed as doubles, which cannot overflow. */
DEVICE double gather_scale(const gather_params &p, const row_entry &entry) {
    __shared__ double warp_sums[GATHER_THREADS / 32];
    double sum = 0;
    for (uint32_t k = threadIdx.x * 8; k < p.k; k += GATHER_BLOCK_K) {
        float x[8];
        gather_read(p, entry, k, x);
        for (double value : x)
            sum = fma(value, value, sum);
    }
    for (int distance = 16; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    if (lane_id() == 0)
        warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    for (double part : warp_sums)
        sum += part;
    return sum == 0 ? 1 : 1 / sqrt(sum);
}

extern "C" __global__ void __launch_bounds__(GATHER_THREADS) gather(const __grid_constant__ gather_params p) {
    __shared__ row_entry shared_entry;
    let_next_kernel_start();
    uint32_t row = blockIdx.x;
    if (threadIdx.x == 0) {
        shared_entry = row_at(p.rows, row);
        if (blockIdx.y == 0) {
            at<uint32_t>(p.thresholds)[row] = 0;
            if (p.rows.table != 0)
                at<row_entry>(p.table_copy)[row] = shared_entry;
        }
    }
    __syncthreads();
    row_entry entry = shared_entry;
    double scale = p.normalize ? gather_scale(p, entry) : 1;

    for (uint32_t k = blockIdx.y * GATHER_BLOCK_K + threadIdx.x * 8; k < p.pitch;
         k += gridDim.y * GATHER_BLOCK_K) {
        float x[8];
        gather_read(p, entry, k, x);
        if (p.normalize)
            for (float &value : x)
                value = static_cast<float>(value * scale);
        uint32_t pairs[4];
        bool overflowed = false;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            pairs[i / 2] = narrow_pair(x[i & ~1], x[i | 1], p.bf16);
            overflowed |=
                isfinite(x[i]) && isinf(widen(static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)), p.bf16));
        }
        *at<uint4>(p.a + 2 * (static_cast<uint64_t>(row) * p.pitch + k)) =
            make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        if (overflowed)
            at<uint8_t>(p.overflowed)[row] = 1;
    }
}

/* What a plan needs in order to judge its candidates: random inputs, the reference order, and a comparison.
 */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/rows.cuh"

DEVICE uint64_t grid_thread() {
    return static_cast<uint64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

/* Close to standard normal: the sum of four uniform values cut from one splitmix64 hash. */
extern "C" __global__ void fill(const fill_params p) {
    for (uint64_t i = grid_thread(); i < p.count; i += gridDim.x * blockDim.x) {
        uint64_t bits = (i + (p.seed << 40)) * 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        bits ^= bits >> 31;
        uint32_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        at<uint16_t>(p.to)[i] = narrow_pair((sum / 65535.0F - 2) * 1.7320508F, 0, p.bf16);
    }
}

/* The reference order, as plainly as it can be written: a warp for each 8 rows × 16 columns, giving f32.
 * A block is four warps side by side, and the rows must be a multiple of 8. */
extern "C" __global__ void reference(const __grid_constant__ tile_params p) {
    uint64_t row = blockIdx.y * 8, column = grid_thread() / 32 * 16;
    uint32_t lane = lane_id(), pairs = p.row_bytes / 4;
    const uint32_t *a = at<uint32_t>(p.a) + (row + lane / 4) * pairs + lane % 4;
    const uint32_t *low = at<uint32_t>(p.b) + (column + lane / 4) * pairs + lane % 4, *high = low + 8 * pairs;
    float c[4] = {};
#pragma unroll 4
    for (uint32_t i = 0; i < pairs; i += 8) {
        uint4 b = make_uint4(low[i], high[i], low[i + 4], high[i + 4]);
        if (p.finish.type == VALUES_BF16)
            multiply_step<true>(c, b, a[i], a[i + 4]);
        else
            multiply_step<false>(c, b, a[i], a[i + 4]);
    }
    for (int i = 0; i < 4; i++)
        at<float>(row_at(p.finish.rows, row + accumulator_row(i)).c)[column + accumulator_column(i)] = c[i];
}

extern "C" __global__ void compare(const compare_params p) {
    uint32_t unlike = 0;
    for (uint64_t i = grid_thread(); i < p.count; i += gridDim.x * blockDim.x) {
        float wanted = at<float>(p.reference)[i];
        if (p.is_f32)
            unlike += at<uint32_t>(p.candidate)[i] != __float_as_uint(wanted);
        else
            unlike += at<uint16_t>(p.candidate)[i] != narrow_pair(wanted, 0, p.bf16);
    }
    if (unlike != 0)
        atomicAdd(at<uint32_t>(p.unlike), unlike);
}

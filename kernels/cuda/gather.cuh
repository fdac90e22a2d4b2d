/* Brings a batch's rows, from wherever each lies, into one padded block of the matrix's type on the device.
 * Block (row, y) takes the y-th part of its row. */
#pragma once

#include "kernels/cuda/convert.cuh"

extern "C" __global__ void __launch_bounds__(GATHER_THREADS) gather(const __grid_constant__ gather_params p) {
    __shared__ row_entry entry;
    let_next_kernel_start();
    uint32_t row = blockIdx.x;
    if (threadIdx.x == 0)
        entry = row_at(p.rows, row);
    __syncthreads();

    uint32_t values = padded_values(p.format), all_parts = gridDim.y * GATHER_BLOCK_K;
    uint32_t part = (values + all_parts - 1) / all_parts * GATHER_BLOCK_K;
    int shift = convert_row<false>(p.format, entry.a, entry.a_type, p.a + row * p.format.row_bytes,
                                   threadIdx.x, blockIdx.y * part, min(values, (blockIdx.y + 1) * part));
    if (threadIdx.x == 0 && blockIdx.y == 0) {
        at<uint32_t>(p.thresholds)[row] = 0;
        at<int32_t>(p.shifts)[row] = shift;
        if (p.rows.table != 0)
            at<row_entry>(p.table_copy)[row] = entry;
    }
}

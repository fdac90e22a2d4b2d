/* Selection and sorting by one block of at least 256 threads, in lists of any length and in any memory.
 * Every thread calls these, with the same arguments, once the list is visible to all. */
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "kernels/cuda/ptx.cuh"

/* The k-th largest of `key_at(0)` to `key_at(count - 1)`, which are at least k, found a byte at a time. */
template <class Key, class KeyAt> DEVICE Key block_kth_largest(uint32_t count, uint32_t k, KeyAt key_at) {
    __shared__ uint32_t bins[256], found_byte, found_above;
    __shared__ cub::WarpScan<uint32_t>::TempStorage scan;
    Key found = 0;
#pragma unroll 1
    for (int shift = 8 * sizeof(Key) - 8; shift >= 0; shift -= 8) {
        if (threadIdx.x < 256)
            bins[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 1
        for (uint32_t first = threadIdx.x; first < count; first += 4 * blockDim.x) {
            Key keys[4];
#pragma unroll
            for (int j = 0; j < 4; j++)
                keys[j] = key_at(min(first + j * blockDim.x, count - 1));
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (first + j * blockDim.x < count && (keys[j] ^ found) >> shift < 256)
                    atomicAdd(&bins[keys[j] >> shift & 255], 1);
        }
        __syncthreads();
        if (threadIdx.x < 32) {
            uint32_t top = 255 - 8 * threadIdx.x, sum = 0, above;
#pragma unroll
            for (int j = 0; j < 8; j++)
                sum += bins[top - j];
            cub::WarpScan<uint32_t>(scan).ExclusiveSum(sum, above);
#pragma unroll
            for (int j = 0; j < 8; above += bins[top - j], j++)
                if (above < k && above + bins[top - j] >= k)
                    found_byte = top - j, found_above = above;
        }
        __syncthreads();
        found |= static_cast<Key>(found_byte) << shift;
        k -= found_above;
    }
    return found;
}

/* Moves the items that are `wanted` to the front, in no order, and returns how many they are. */
template <class T, class Wanted> DEVICE uint32_t block_keep(T *items, uint32_t count, Wanted wanted) {
    __shared__ uint32_t kept;
    __syncthreads();
    if (threadIdx.x == 0)
        kept = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += 4 * blockDim.x) {
        T own[4];
#pragma unroll
        for (int j = 0; j < 4; j++)
            own[j] = items[min(first + j * blockDim.x + threadIdx.x, count - 1)];
        __syncthreads();
#pragma unroll
        for (int j = 0; j < 4; j++)
            if (first + j * blockDim.x + threadIdx.x < count && wanted(own[j]))
                items[atomicAdd(&kept, 1)] = own[j];
    }
    __syncthreads();
    return kept;
}

/* A bitonic sort whose comparisons all point one way, so the count need not be a power of two. */
template <class T, class Before> DEVICE void block_sort(T *items, uint32_t count, Before comes_before) {
#pragma unroll 1
    for (uint32_t span = 2; span < 2 * count; span *= 2) {
#pragma unroll 1
        for (uint32_t gap = span / 2; gap > 0; gap /= 2) {
#pragma unroll 1
            for (uint32_t pair = threadIdx.x, i; (i = 2 * pair - (pair & (gap - 1))) < count;
                 pair += blockDim.x) {
                uint32_t other = gap == span / 2 ? i ^ (span - 1) : i + gap;
                if (other >= count)
                    continue;
                T first = items[i], second = items[other];
                if (comes_before(second, first))
                    items[i] = second, items[other] = first;
            }
            __syncthreads();
        }
    }
}

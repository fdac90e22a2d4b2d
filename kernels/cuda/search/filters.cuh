/* Finds the rows of a round that pass each filter. A thread takes half of a tile. */
#pragma once

#include "kernels/cuda/search/rows.cuh"

static_assert(FILTER_SLOTS == TILE_SLOTS / 2, "half of each word of a bitmap");

/* A thread's rows, with their keys in the column that was last tested. */
struct FilterRows {
    table_place first;
    uint32_t live = 0, present = 0;
    uint32_t column = UINT32_MAX;
    int64_t keys[FILTER_SLOTS];

    __device__ uint32_t bits(const table_layout &layout, uint32_t wanted) const {
        return __ldg(table_bits(&layout, first, wanted)) >> first.index % 32 & 0xffff;
    }

    __device__ void load(const table_layout &layout, uint32_t wanted) {
        if (column == wanted)
            return;
        column = wanted;
        present = bits(layout, column);
#pragma unroll
        for (int j = 0; j < FILTER_SLOTS; j += 2) {
            longlong2 two = __ldg(reinterpret_cast<longlong2 *>(table_key(&layout, first, column) + j));
            keys[j] = two.x, keys[j + 1] = two.y;
        }
    }
};

/* A bit for each of the rows for whose key `holds`. */
template <class Holds> DEVICE uint32_t rows_where(const FilterRows &rows, Holds holds) {
    uint32_t found = 0;
#pragma unroll
    for (int j = 0; j < FILTER_SLOTS; j++)
        if (holds(rows.keys[j]))
            found |= 1 << j;
    return found;
}

/* Rows go from test to test as bits. One that jumps over tests keeps the number of the test that it awaits.
 */
DEVICE uint32_t passing_rows(const search_params &p, filter_program filter, FilterRows &rows) {
    uint32_t awaited[FILTER_SLOTS] = {}, last_awaited = 0, arriving = rows.live, passed = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < filter.test_count; i++) {
        uint32_t tested = arriving;
        arriving = 0;
        if (i > 0 && i <= last_awaited) {
#pragma unroll
            for (int j = 0; j < FILTER_SLOTS; j++)
                tested |= (awaited[j] == i) << j;
        }
        if (!__any_sync(WHOLE_WARP, tested != 0)) {
            if (i >= last_awaited) /* which is the same in every lane */
                break;
            continue;
        }
        filter_test test = p.tests[filter.first_test + i];
        const int64_t *values = p.filter_values + filter.first_value;
        rows.load(p.table.layout, test.column);
        uint32_t inside =
            test.value_count == 0 /* which needs no branches */
                ? rows_where(rows, [&](int64_t key) { return filter_is_in_range(&test, key); })
                : rows_where(rows, [&](int64_t key) { return filter_is_inside(&test, values, key); });
        auto send = [&](uint32_t sent, uint32_t target) {
            passed |= target == FILTER_PASS ? sent : 0;
            arriving |= target == i + 1 ? sent : 0;
            if (target == i + 1 || target >= FILTER_PASS || !__any_sync(WHOLE_WARP, sent != 0))
                return;
            last_awaited = max(last_awaited, target);
#pragma unroll
            for (int j = 0; j < FILTER_SLOTS; j++)
                awaited[j] = sent >> j & 1 ? target : awaited[j];
        };
        send(tested & ~rows.present, test.if_null);
        send(tested & rows.present & inside, test.if_inside);
        send(tested & rows.present & ~inside, test.if_outside);
    }
    return passed | arriving; /* the second if there are no tests */
}

/* Each thread takes every gridDim.y-th filter. */
extern "C" __global__ void __launch_bounds__(TABLE_THREADS, FILTER_BLOCKS)
    apply_filters(const __grid_constant__ search_params p) {
    let_next_kernel_start();
    uint32_t thread = blockIdx.x * TABLE_THREADS + threadIdx.x, tile = thread / 2, half = thread % 2;
    FilterRows rows = {place_of(p.table, first_slot_of(p, tile) + half * FILTER_SLOTS)};
    rows.live = rows.bits(p.table.layout, FILTER_ID);
    wait_for_previous_kernel();
    for (uint32_t filter = blockIdx.y; filter < p.filter_count; filter += gridDim.y) {
        uint32_t passed = passing_rows(p, p.filters[filter], rows);
        if (tile < p.count)
            reinterpret_cast<uint16_t *>(p.passing + tile * p.filter_count + filter)[half] = passed;
    }
}

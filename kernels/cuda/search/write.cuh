/* The three stages of a write, which daemon/backend/table_steps.h describes. */
#pragma once

#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/search/rows.cuh"

DEVICE void round_row(const device_table &table, uint32_t slot) {
    const table_layout &layout = table.layout;
    table_place place = place_of(table, slot);
    const char *vector = table_vector(&layout, place);
    float factor = layout.metric == METRIC_COSINE ? *table_factor(&layout, place) : 1;
    screen_row *summaries = reinterpret_cast<screen_row *>(copy_of_tile(table, slot));
    int8_t *values = reinterpret_cast<int8_t *>(summaries + TILE_SLOTS) + slot % TILE_SLOTS * COPY_CHUNK;
    Rounding rounding = round_vector(
        table, [&](uint32_t i) { return value_at(layout.type, vector, i) * factor; },
        [&](uint32_t i, int8_t steps) {
            values[i / COPY_CHUNK * COPY_CHUNK * TILE_SLOTS + i % COPY_CHUNK] = steps;
        });
    if (lane_id() == 0)
        summaries[slot % TILE_SLOTS] = screen_row_of(layout.metric, rounding.measures);
}

DEVICE void store_vector(const table_layout &layout, table_place place, const char *given) {
    auto load = [&](uint32_t i) { return value_at(layout.type, given, i); };
    double squares = sum_squares(layout.dim, load);
    float scale = score_row_scale(layout.metric, squares);
    char *vector = table_vector(&layout, place);
    for_lane(layout.dim, load, [&](uint32_t i, float value) {
        if (layout.type == VALUES_F32)
            reinterpret_cast<float *>(vector)[i] = value * scale;
        else
            reinterpret_cast<uint16_t *>(vector)[i] =
                narrow_pair(value * scale, 0, layout.type == VALUES_BF16);
    });
    if (lane_id() == 0)
        *table_factor(&layout, place) = score_row_factor(squares, scale);
    __syncwarp();
}

/* Neighbouring slots share the words of a bitmap. Returns whether the key was present before. */
DEVICE bool store_key(const table_layout &layout, table_place place, uint32_t column, int64_t key,
                      bool present) {
    uint32_t *bits = table_bits(&layout, place, column), bit = 1U << place.index % 32;
    *table_key(&layout, place, column) = key;
    return (present ? atomicOr(bits, bit) : atomicAnd(bits, ~bit)) & bit;
}

DEVICE uint32_t warp_in_grid() {
    return blockIdx.x * (blockDim.x / 32) + warp_id();
}

/* A warp for each row. */
extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
    store_rows(const __grid_constant__ write_params p) {
    const table_layout &layout = p.table.layout;
    uint32_t row = warp_in_grid();
    if (row >= p.count)
        return;
    table_place place = place_of(p.table, p.slots[row]);
    int64_t id = p.ids[row];
    bool existed = __any_sync(WHOLE_WARP, lane_id() == 0 && store_key(layout, place, FILTER_ID, id, id >= 0));
    if (id < 0)
        return;
    for (uint32_t i = lane_id(); i < layout.attribute_count; i += 32) {
        if (p.attributes != nullptr)
            store_key(layout, place, i, p.attributes[row * layout.attribute_count + i],
                      p.present[row] >> i & 1);
        else if (!existed)
            store_key(layout, place, i, 0, false);
    }
    if (p.vectors == nullptr)
        return;
    store_vector(layout, place, p.vectors + row * layout.dim * (layout.type == VALUES_F32 ? 4 : 2));
    if (p.table.copy_pitch != 0)
        round_row(p.table, p.slots[row]);
}

extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
    round_again(const __grid_constant__ write_params p) {
    uint32_t slot = p.first + warp_in_grid();
    if (*p.table.has_drifted && slot < p.first + p.count &&
        table_holds_row(&p.table.layout, place_of(p.table, slot)))
        round_row(p.table, slot);
}

struct Sample {
    const char *vector;
    float factor;
    double distance_squares; /* from the mean */
};

DEVICE double sum_over_block(double value) {
    using Reduce = cub::BlockReduce<double, CENTRE_THREADS>;
    __shared__ Reduce::TempStorage storage;
    __shared__ double total;
    double sum = Reduce(storage).Sum(value);
    if (threadIdx.x == 0)
        total = sum;
    __syncthreads();
    sum = total;
    __syncthreads();
    return sum;
}

/* Sets `new_mean` and each sample's distance from it, and returns the mean of those. */
DEVICE double average(const device_table &table, Sample *samples, uint32_t count) {
    value_type type = table.layout.type;
    for (uint32_t i = threadIdx.x; i < table.layout.dim; i += CENTRE_THREADS) {
        double sum = 0;
#pragma unroll 8
        for (uint32_t j = 0; j < count; j++)
            sum += value_at(type, samples[j].vector, i) * samples[j].factor;
        table.new_mean[i] = static_cast<float>(sum / count);
    }
    __syncthreads();
    for (Sample *sample = samples + warp_id(); sample < samples + count; sample += CENTRE_THREADS / 32) {
        double squares = sum_squares(table.layout.dim, [&](uint32_t i) {
            return value_at(type, sample->vector, i) * sample->factor - table.new_mean[i];
        });
        if (lane_id() == 0)
            sample->distance_squares = squares;
    }
    __syncthreads();
    return sum_over_block(threadIdx.x < count ? samples[threadIdx.x].distance_squares : 0) / count;
}

/* Lists the threads' samples that are `wanted`, and returns how many there are. */
DEVICE uint32_t list_samples(Sample *samples, Sample own, bool wanted) {
    __shared__ uint32_t listed;
    if (threadIdx.x == 0)
        listed = 0;
    __syncthreads();
    if (wanted)
        samples[atomicAdd(&listed, 1)] = own;
    return __syncthreads_count(wanted);
}

/* One block, with a thread for each sample. `count` is the table's slots. */
extern "C" __global__ void __launch_bounds__(CENTRE_THREADS)
    find_centre(const __grid_constant__ write_params p) {
    __shared__ Sample samples[SCREEN_SAMPLES];
    const device_table &table = p.table;
    const table_layout &layout = table.layout;
    table_place place = place_of(table, screen_sample_slot(min(threadIdx.x, p.count - 1), p.count));
    Sample own = {table_vector(&layout, place),
                  layout.metric == METRIC_L2 ? 1 : *table_factor(&layout, place), 0};
    uint32_t count = list_samples(samples, own, threadIdx.x < p.count && table_holds_row(&layout, place));
    bool has_drifted = false;
    if (count > 0) {
        double spread = average(table, samples, count);
        own = samples[min(threadIdx.x, count - 1)];
        count = list_samples(samples, own,
                             threadIdx.x < count && screen_is_typical(own.distance_squares, spread));
        spread = average(table, samples, count);
        double shift = sum_squares(layout.dim, [&](uint32_t i) { return table.new_mean[i] - table.mean[i]; });
        has_drifted = __syncthreads_or(screen_has_drifted(shift, spread));
    }
    if (threadIdx.x == 0)
        *table.has_drifted = has_drifted;
    if (!has_drifted)
        return;
    double squares = sum_squares(layout.dim, [&](uint32_t i) { return table.new_mean[i]; });
    for (uint32_t i = threadIdx.x; i < layout.dim; i += CENTRE_THREADS) {
        table.mean[i] = table.new_mean[i];
        table.centre[i] = static_cast<float>(table.new_mean[i] * screen_centre_scale(layout.metric, squares));
    }
}

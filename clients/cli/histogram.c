#include "clients/cli/histogram.h"

#include <math.h>

enum { STEPS = 1 << HISTOGRAM_STEP_BITS };

static unsigned bucket_of(uint64_t ns) {
    if (ns < STEPS)
        return (unsigned)ns;
    if (ns >> HISTOGRAM_RANGE_BITS != 0)
        return HISTOGRAM_BUCKETS - 1;
    unsigned shift = 63 - (unsigned)__builtin_clzll(ns) - HISTOGRAM_STEP_BITS;
    return shift * STEPS + (unsigned)(ns >> shift);
}

static uint64_t middle_of(unsigned bucket) {
    if (bucket < STEPS)
        return bucket;
    unsigned shift = bucket / STEPS - 1;
    return ((uint64_t)(STEPS + bucket % STEPS) << shift) + ((uint64_t)1 << shift) / 2;
}

void histogram_add(struct histogram *histogram, uint64_t ns) {
    histogram->buckets[bucket_of(ns)]++;
    histogram->count++;
    histogram->sum_ns += ns;
    if (ns > histogram->max_ns)
        histogram->max_ns = ns;
}

void histogram_merge(struct histogram *into, const struct histogram *from) {
    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++)
        into->buckets[i] += from->buckets[i];
    into->count += from->count;
    into->sum_ns += from->sum_ns;
    if (from->max_ns > into->max_ns)
        into->max_ns = from->max_ns;
}

double histogram_quantile_us(const struct histogram *histogram, double fraction) {
    uint64_t rank = (uint64_t)ceil(fraction * (double)histogram->count);
    if (rank >= histogram->count)
        return (double)histogram->max_ns / 1e3;
    unsigned bucket = 0;
    for (uint64_t seen = histogram->buckets[0]; seen < rank || seen == 0; seen += histogram->buckets[bucket])
        bucket++;
    return fmin((double)middle_of(bucket), (double)histogram->max_ns) / 1e3;
}

json_t *histogram_to_json(const struct histogram *histogram) {
    double mean_us = histogram->count == 0 ? 0 : (double)histogram->sum_ns / (double)histogram->count / 1e3;
    return json_pack("{sI sf sf sf sf sf sf}", "requests", (json_int_t)histogram->count, "mean_us", mean_us,
                     "p50_us", histogram_quantile_us(histogram, 0.5), "p90_us",
                     histogram_quantile_us(histogram, 0.9), "p99_us", histogram_quantile_us(histogram, 0.99),
                     "p999_us", histogram_quantile_us(histogram, 0.999), "max_us",
                     histogram_quantile_us(histogram, 1));
}

/* A record of latencies in fixed memory, true to 0.2%. It holds no pointers, so it may lie in memory that
 * processes share; a zeroed one is empty. One thread at a time. */
#ifndef CLIENTS_CLI_HISTOGRAM_H
#define CLIENTS_CLI_HISTOGRAM_H

#include <jansson.h>
#include <stdint.h>

enum {
    HISTOGRAM_STEP_BITS = 8,   /* 256 buckets for each power of two */
    HISTOGRAM_RANGE_BITS = 42, /* over an hour, in nanoseconds */
    HISTOGRAM_BUCKETS = (HISTOGRAM_RANGE_BITS - HISTOGRAM_STEP_BITS + 1) << HISTOGRAM_STEP_BITS,
};

struct histogram {
    uint64_t count;
    uint64_t sum_ns;
    uint64_t max_ns;
    uint64_t buckets[HISTOGRAM_BUCKETS];
};

void histogram_add(struct histogram *histogram, uint64_t ns);
void histogram_merge(struct histogram *into, const struct histogram *from);

/* The smallest latency that at least `fraction` of the samples do not exceed; 0 if there are none. */
double histogram_quantile_us(const struct histogram *histogram, double fraction);

/* A new object with requests, mean_us, p50_us, p90_us, p99_us, p999_us and max_us. */
json_t *histogram_to_json(const struct histogram *histogram);

#endif

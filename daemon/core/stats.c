#include "daemon/core/stats.h"

#include <stdlib.h>
#include <string.h>

#include "proto/arithmetic.h"

typedef _Atomic uint64_t counter;

struct live_histogram {
    counter sum;
    counter buckets[HISTOGRAM_BUCKETS];
};

struct matrix_stats {
    counter rows, compute_ns, queued_rows, largest_batch_rows;
    struct live_histogram queue_time, device_time, batch_rows;
    counter failures[STATUS_COUNT];
    char name[MATRIX_NAME_MAX + 1];
    counter refusals[STATUS_COUNT]; /* the only ones with many writers */
};

struct stats {
    atomic_size_t count;
    struct matrix_stats *entries[STATS_NAMES_MAX + 1];
};

struct stats *stats_create(void) {
    struct stats *stats = calloc(1, sizeof *stats);
    if (stats == NULL)
        return NULL;
    stats->entries[0] = calloc(1, sizeof(struct matrix_stats));
    if (stats->entries[0] == NULL) {
        free(stats);
        return NULL;
    }
    atomic_init(&stats->count, 1);
    return stats;
}

void stats_destroy(struct stats *stats) {
    if (stats == NULL)
        return;
    for (size_t i = 0; i < stats_count(stats); i++)
        free(stats->entries[i]);
    free(stats);
}

size_t stats_count(const struct stats *stats) {
    return atomic_load_explicit(&stats->count, memory_order_acquire);
}

struct matrix_stats *stats_entry(struct stats *stats, const char *name) {
    if (name == NULL)
        return stats->entries[0];
    size_t count = stats_count(stats);
    for (size_t i = 0; i < count; i++) {
        if (strcmp(stats->entries[i]->name, name) == 0)
            return stats->entries[i];
    }
    struct matrix_stats *entry = count < COUNT_OF(stats->entries) ? calloc(1, sizeof *entry) : NULL;
    if (entry == NULL)
        return stats->entries[0];
    memcpy(entry->name, name, strnlen(name, MATRIX_NAME_MAX));
    stats->entries[count] = entry;
    atomic_store_explicit(&stats->count, count + 1, memory_order_release);
    return entry;
}

static uint64_t get(const counter *value) {
    return atomic_load_explicit(value, memory_order_relaxed);
}

/* With one writer, no locked instruction is needed. */
static void add(counter *value, uint64_t amount) {
    atomic_store_explicit(value, get(value) + amount, memory_order_relaxed);
}

static void observe(struct live_histogram *histogram, uint64_t value, uint64_t unit) {
    uint64_t units = divide_up(value, unit);
    int bucket = units <= 1 ? 0 : 64 - __builtin_clzll(units - 1);
    add(&histogram->buckets[least(bucket, HISTOGRAM_BUCKETS - 1)], 1);
    add(&histogram->sum, value);
}

void stats_count_refusal(struct matrix_stats *entry, enum status status) {
    atomic_fetch_add_explicit(&entry->refusals[status], 1, memory_order_relaxed);
}

void stats_record_queued(struct matrix_stats *entry, int64_t change_rows) {
    add(&entry->queued_rows, (uint64_t)change_rows);
}

void stats_record_batch(struct matrix_stats *entry, uint32_t rows, uint64_t device_ns) {
    observe(&entry->batch_rows, rows, 1);
    observe(&entry->device_time, device_ns, 1000);
    if (rows > get(&entry->largest_batch_rows))
        atomic_store_explicit(&entry->largest_batch_rows, rows, memory_order_relaxed);
}

void stats_record_result(struct matrix_stats *entry, uint64_t rows, uint64_t queue_ns, uint64_t compute_ns) {
    add(&entry->rows, rows);
    add(&entry->compute_ns, compute_ns);
    observe(&entry->queue_time, queue_ns, 1000);
}

void stats_record_error(struct matrix_stats *entry, enum status status) {
    add(&entry->failures[status], 1);
}

static void sum_histogram(const struct live_histogram *from, struct histogram *to) {
    for (size_t i = 0; i < HISTOGRAM_BUCKETS; i++) {
        uint64_t count = get(&from->buckets[i]);
        to->buckets[i] += count;
        to->count += count;
    }
    to->sum += get(&from->sum);
}

static void sum_entries(const struct matrix_stats *const *entries, size_t count,
                        struct stats_report *report) {
    *report = (struct stats_report){.name = entries[0]->name};
    for (size_t i = 0; i < count; i++) {
        const struct matrix_stats *entry = entries[i];
        report->rows += get(&entry->rows);
        report->compute_ns += get(&entry->compute_ns);
        report->queued_rows += get(&entry->queued_rows);
        if (get(&entry->largest_batch_rows) > report->largest_batch_rows)
            report->largest_batch_rows = get(&entry->largest_batch_rows);
        sum_histogram(&entry->queue_time, &report->queue_time);
        sum_histogram(&entry->device_time, &report->device_time);
        sum_histogram(&entry->batch_rows, &report->batch_rows);
        for (size_t code = 0; code < STATUS_COUNT; code++) {
            uint64_t failures = get(&entry->failures[code]);
            uint64_t errors = failures + get(&entry->refusals[code]);
            report->requests += failures;
            report->errors += errors;
            report->errors_by_code[code] += errors;
        }
    }
    report->succeeded = report->queue_time.count;
    report->requests += report->succeeded;
    report->request_ns = report->queue_time.sum + report->compute_ns;
    report->batches = report->batch_rows.count;
}

void stats_read_entry(const struct matrix_stats *entry, struct stats_report *report) {
    sum_entries(&entry, 1, report);
}

void stats_read(const struct stats *stats, size_t index, struct stats_report *report) {
    stats_read_entry(stats->entries[index], report);
}

void stats_read_total(const struct stats *stats, struct stats_report *report) {
    sum_entries((const struct matrix_stats *const *)stats->entries, stats_count(stats), report);
}

#include "daemon/front/http/monitor.h"

#include <stdlib.h>

#include "daemon/front/http/request.h"
#include "daemon/support/metrics.h"
#include "daemon/table/tables.h"
#include "proto/clock.h"

static void reply(struct exchange *exchange, bool healthy, json_t *json) {
    http_request_of(exchange)->code = healthy ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE;
    text_add_json(&exchange->reply, json);
}

static double checked_age_s(const struct engine *engine) {
    return (double)engine_vitals(engine, clock_now_ns()).checked_age_ns / 1e9;
}

static json_t *list_names(struct matrix *const *entries, size_t count) {
    json_t *names = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(names, json_string(entries[i]->name));
    return names;
}

static void write_health(struct exchange *exchange) {
    struct service *service = exchange->session->service;
    const struct catalog *catalog = service_catalog(service);
    char reason[ERROR_MESSAGE_BYTES];
    (void)log_escape(service->reason, reason, sizeof reason);
    reply(exchange, service->status == HEALTH_READY,
          json_pack("{s:s, s:s, s:s, s:s?, s:o, s:o, s:o?}", "status", health_name(service->status), "reason",
                    reason, "backend", service->options->backend, "device",
                    service->backend != NULL ? service->backend->info.device : NULL, "matrices",
                    list_names(catalog->matrices, catalog->count), "tables",
                    list_names(catalog->tables, catalog->table_count), "checked_age_s",
                    service->engine != NULL ? json_real(checked_age_s(service->engine)) : NULL));
}

static void write_live(struct exchange *exchange) {
    bool live = exchange->session->service->status != HEALTH_FAILED;
    reply(exchange, live, json_pack("{s:b}", "live", live));
}

static void write_ready(struct exchange *exchange) {
    bool ready = exchange->session->service->status == HEALTH_READY;
    reply(exchange, ready, json_pack("{s:b}", "ready", ready));
}

static void write_counter(FILE *out, const struct stats *stats, const char *name, const char *help,
                          size_t offset) {
    metrics_family(out, name, "counter", help);
    for (size_t i = 1; i < stats_count(stats); i++) {
        struct stats_report report;
        stats_read(stats, i, &report);
        const uint64_t *value = (const void *)((const char *)&report + offset);
        metrics_sample(out, name, METRICS_LABELS("matrix", report.name), (double)*value);
    }
}

static void write_errors(FILE *out, const struct stats *stats) {
    metrics_family(out, "matmuld_errors_total", "counter", "Errors answered, refusals included.");
    for (size_t i = 0; i < stats_count(stats); i++) {
        struct stats_report report;
        stats_read(stats, i, &report);
        for (enum status code = STATUS_OK + 1; code < STATUS_COUNT; code++) {
            /* A rate misses the step from an absent series to 1, so the codes that alerts watch start at 0.
             */
            bool watched = i == 0 || code == STATUS_OVERLOADED || code == STATUS_TIMEOUT;
            if (watched || report.errors_by_code[code] > 0)
                metrics_sample(out, "matmuld_errors_total",
                               METRICS_LABELS("matrix", report.name, "code", status_name(code)),
                               (double)report.errors_by_code[code]);
        }
    }
}

static void write_histograms(FILE *out, const struct stats_report *total) {
    enum { ROW_BUCKETS = 11 };
    _Static_assert(1 << (ROW_BUCKETS - 1) == BACKEND_PASS_ROWS, "the last bound is the tallest batch");
    metrics_histogram(
        out, "matmuld_queue_seconds", "Time from a request's acceptance to the first work on it.",
        (struct metrics_buckets){total->queue_time.buckets, HISTOGRAM_BUCKETS, HISTOGRAM_BUCKETS - 1, 1e-6},
        (double)total->queue_time.sum / 1e9);
    metrics_histogram(
        out, "matmuld_device_seconds", "Time that a batch took on the device.",
        (struct metrics_buckets){total->device_time.buckets, HISTOGRAM_BUCKETS, HISTOGRAM_BUCKETS - 1, 1e-6},
        (double)total->device_time.sum / 1e9);
    metrics_histogram(out, "matmuld_batch_rows", "Rows in a batch.",
                      (struct metrics_buckets){total->batch_rows.buckets, HISTOGRAM_BUCKETS, ROW_BUCKETS, 1},
                      (double)total->batch_rows.sum);
}

static void write_device(FILE *out, const struct service *service) {
    const struct backend *backend = service->backend;
    metrics_family(out, "matmuld_info", "gauge", "Always 1. The labels describe this daemon.");
    metrics_sample(out, "matmuld_info",
                   METRICS_LABELS("release", MATMULD_RELEASE, "backend", backend->info.name, "device",
                                  backend->info.device, "arithmetic", backend->info.arithmetic),
                   1);
    metrics_gauge(out, "matmuld_device_memory_bytes", "Device memory in matrices, scratch and regions.",
                  (double)backend->ops->memory_bytes(backend));
    metrics_gauge(out, "matmuld_checked_product_age_seconds", "Time since a checked product last passed.",
                  checked_age_s(service->engine));
}

static void write_matrices(FILE *out, const struct catalog *catalog) {
    metrics_family(out, "matmuld_matrix_info", "gauge", "Always 1, for each matrix being served.");
    for (size_t i = 0; i < catalog->count; i++) {
        char version[VERSION_DIGITS + 1];
        version_format(catalog->matrices[i]->version, version);
        metrics_sample(out, "matmuld_matrix_info",
                       METRICS_LABELS("matrix", catalog->matrices[i]->name, "version", version), 1);
    }
}

static void write_gauges(FILE *out, const struct service *service, const struct stats_report *total) {
    metrics_gauge(out, "matmuld_ready", "1 while new work is accepted.", service->status == HEALTH_READY);
    metrics_gauge(out, "matmuld_last_reload_failed", "1 from a failed reload until a good one.",
                  service->loader != NULL && loader_last_reload_failed(service->loader));
    metrics_gauge(out, "matmuld_queued_rows", "Rows accepted and not yet in a batch.",
                  (double)total->queued_rows);
    metrics_gauge(out, "matmuld_waiting_requests", "Requests that wait for memory.",
                  (double)service->admission.waiting_count);
    metrics_family(out, "matmuld_connections", "gauge", "Open connections.");
    metrics_sample(out, "matmuld_connections", METRICS_LABELS("transport", "socket"),
                   (double)service->admission.quota.used[RESOURCE_CONNECTIONS]);
    metrics_sample(out, "matmuld_connections", METRICS_LABELS("transport", "http"),
                   (double)service->http_connections);
    metrics_gauge(out, "matmuld_host_memory_bytes", "Host memory held for clients, regions included.",
                  (double)service->admission.budget.used_bytes);
    metrics_gauge(out, "matmuld_host_memory_limit_bytes", "The option limits.memory_bytes.",
                  (double)service->admission.budget.limit_bytes);
    metrics_gauge(out, "matmuld_region_bytes", "Memory in regions and rings.",
                  (double)service->admission.quota.used[RESOURCE_REGION_BYTES]);
}

static void write_process(FILE *out, const struct service *service) {
    size_t resident_bytes = 0;
    if (uv_resident_set_memory(&resident_bytes) == 0)
        metrics_gauge(out, "process_resident_memory_bytes", "Resident memory.", (double)resident_bytes);
    metrics_family(out, "process_cpu_seconds_total", "counter", "User and system time.");
    metrics_sample(out, "process_cpu_seconds_total", NULL, (double)clock() / CLOCKS_PER_SEC);
    metrics_gauge(out, "process_start_time_seconds", "When the process started, since the epoch.",
                  (double)service->started_at);
}

static void write_metrics(struct exchange *exchange) {
    struct service *service = exchange->session->service;
    const struct stats *stats = registry_stats(service->registry);
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (out != NULL) {
        struct stats_report total;
        stats_read_total(stats, &total);
        write_counter(out, stats, "matmuld_requests_total", "Requests accepted and answered.",
                      offsetof(struct stats_report, requests));
        write_counter(out, stats, "matmuld_rows_total", "Rows answered with a result.",
                      offsetof(struct stats_report, rows));
        write_counter(out, stats, "matmuld_batches_total", "Batches run.",
                      offsetof(struct stats_report, batches));
        write_errors(out, stats);
        write_histograms(out, &total);
        write_gauges(out, service, &total);
        write_matrices(out, service_catalog(service));
        tables_write_metrics(service_catalog(service), out);
        if (service->engine != NULL)
            write_device(out, service);
        write_process(out, service);
        (void)fclose(out);
    }
    http_request_of(exchange)->content_type = "text/plain; version=0.0.4; charset=utf-8";
    exchange->reply.incomplete = text == NULL;
    text_add_bytes(&exchange->reply, text, bytes);
    free(text);
}

const struct operation monitor_health = {.write = write_health, .any_status = true};
const struct operation monitor_live = {.write = write_live, .any_status = true};
const struct operation monitor_ready = {.write = write_ready, .any_status = true};
const struct operation monitor_metrics = {.write = write_metrics, .any_status = true};

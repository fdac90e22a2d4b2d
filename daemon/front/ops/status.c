/* info, health and stats: answered at once from what the loop thread can see. */
#include <string.h>

#include "daemon/epilogue/epilogue.h"
#include "daemon/front/ops/ops.h"
#include "daemon/table/tables.h"
#include "proto/clock.h"

static void add_if_set(struct text *text, const char *name, const char *value) {
    if (value != NULL && value[0] != '\0')
        text_string_field(text, name, value);
}

/* Fields are added with a comma before each, so the comma of an object's first becomes its brace. */
static size_t open_object(struct text *text, const char *before) {
    text_add(text, before);
    return text->bytes;
}

static void close_object(struct text *text, size_t start) {
    if (text->bytes > start)
        text->data[start] = '{';
    text_add(text, text->bytes > start ? "}" : "{}");
}

static void add_limits(struct text *text, const struct options *options) {
    static const char prefix[] = "limits.";
    size_t start = open_object(text, ",\"limits\":");
    for (size_t i = 0; i < option_count; i++) {
        const struct option_row *row = &option_table[i];
        uint64_t value = 0;
        if (strncmp(row->key, prefix, strlen(prefix)) != 0)
            continue;
        memcpy(&value, (const char *)options + row->offset, sizeof value);
        text_count_field(text, row->key + strlen(prefix), value);
    }
    close_object(text, start);
}

static void add_libraries(struct text *text) {
    struct epilogue_versions versions;
    epilogue_versions(&versions);
    size_t start = open_object(text, ",\"libraries\":");
    add_if_set(text, "nvvm", versions.nvvm);
    add_if_set(text, "nvvm_ir", versions.nvvm_ir);
    add_if_set(text, "nvjitlink", versions.nvjitlink);
    close_object(text, start);
}

static void add_features(struct text *text, const struct backend_info *backend) {
    text_add(text, ",\"features\":[\"regions\",\"rings\",\"reload\",\"put\",\"durable_put\",\"epilogue\","
                   "\"top_k\",\"reduce\",\"tables\"");
    text_add(text, backend->kernel_ir != NULL ? ",\"epilogue_ir\"" : "");
    text_add(text, backend->device_memory ? ",\"device_memory\"]" : "]");
}

static void add_matrix(struct text *text, const char *before, const struct matrix *matrix) {
    size_t start = open_object(text, before);
    text_string_field(text, "name", matrix->name);
    text_shape_field(text, matrix->n, matrix->k);
    text_string_field(text, "dtype", dtype_name(matrix->dtype));
    text_version_field(text, matrix->version);
    add_if_set(text, "label", matrix->label);
    text_add(text, matrix->label[0] == '\0' ? ",\"label\":null" : "");
    text_string_field(text, "source", matrix->source);
    add_if_set(text, "narrowed_from", matrix->narrowed_from);
    add_if_set(text, "epilogue", matrix->epilogue);
    text_add(text, matrix->writable ? ",\"writable\":true" : ",\"writable\":false");
    text_add(text, matrix->normalize ? ",\"normalize\":true" : ",\"normalize\":false");
    close_object(text, start);
}

/* An empty list of matrices would pass for an answer while the first load is still under way. */
static bool prepare_info(struct exchange *exchange, struct error *error) {
    const struct service *service = exchange->session->service;
    return (service->status != HEALTH_STARTING && service->backend != NULL) ||
           service_check_ready(service, error);
}

static void write_info(struct exchange *exchange) {
    struct service *service = exchange->session->service;
    const struct backend_info *backend = &service->backend->info;
    const struct catalog *catalog = service_catalog(service);
    struct text *text = &exchange->reply;
    text_count_field(text, "protocol", 1);
    text_string_field(text, "release", MATMULD_RELEASE);
    text_string_field(text, "backend", backend->name);
    text_string_field(text, "device", backend->device);
    add_if_set(text, "device_uuid", backend->device_uuid);
    text_string_field(text, "arithmetic", backend->arithmetic);
    add_features(text, backend);
    add_libraries(text);
    add_limits(text, service->options);
    add_if_set(text, "default_matrix", catalog->fallback != NULL ? catalog->fallback->name : NULL);
    text_add(text, ",\"matrices\":[");
    for (size_t i = 0; i < catalog->count; i++)
        add_matrix(text, i == 0 ? "" : ",", catalog->matrices[i]);
    text_add(text, "],\"tables\":");
    text_add_json(text, tables_describe(catalog));
}

static void write_health(struct exchange *exchange) {
    const struct service *service = exchange->session->service;
    struct text *text = &exchange->reply;
    text_string_field(text, "status", health_name(service->status));
    add_if_set(text, "reason", service->reason);
    struct load_progress progress;
    if (service->loader != NULL && loader_progress(service->loader, &progress)) {
        size_t start = open_object(text, ",\"loading\":");
        text_string_field(text, "matrix", progress.matrix);
        text_count_field(text, "index", progress.index);
        text_count_field(text, "count", progress.count);
        text_count_field(text, "done_bytes", progress.done_bytes);
        text_count_field(text, "total_bytes", progress.total_bytes);
        close_object(text, start);
    }
}

static void add_errors(struct text *text, const struct stats_report *report) {
    text_count_field(text, "errors", report->errors);
    size_t start = open_object(text, ",\"errors_by_code\":");
    for (enum status status = STATUS_OK + 1; status < STATUS_COUNT; status++) {
        if (report->errors_by_code[status] != 0)
            text_count_field(text, status_name(status), report->errors_by_code[status]);
    }
    close_object(text, start);
}

static void add_by_name(struct text *text, const struct stats *stats) {
    text_add(text, ",\"by_name\":[");
    for (size_t i = 1; i < stats_count(stats); i++) {
        struct stats_report report;
        stats_read(stats, i, &report);
        size_t start = open_object(text, i == 1 ? "" : ",");
        text_string_field(text, "name", report.name);
        text_count_field(text, "requests", report.requests);
        text_count_field(text, "succeeded", report.succeeded);
        text_count_field(text, "rows", report.rows);
        text_count_field(text, "batches", report.batches);
        text_count_field(text, "errors", report.errors);
        text_count_field(text, "queued_rows", report.queued_rows);
        text_count_field(text, "request_ns", report.request_ns);
        text_count_field(text, "compute_ns", report.compute_ns);
        close_object(text, start);
    }
    text_add(text, "]");
}

static void write_stats(struct exchange *exchange) {
    struct service *service = exchange->session->service;
    const struct backend *backend = service->backend;
    struct stats_report report;
    stats_read_total(registry_stats(service->registry), &report);

    struct text *text = &exchange->reply;
    text_count_field(text, "requests", report.requests);
    text_count_field(text, "rows", report.rows);
    text_count_field(text, "batches", report.batches);
    text_count_field(text, "largest_batch_rows", report.largest_batch_rows);
    add_errors(text, &report);
    text_count_field(text, "queued_rows", report.queued_rows);
    text_count_field(text, "connections", service->admission.quota.used[RESOURCE_CONNECTIONS]);
    text_count_field(text, "memory_bytes", service->admission.budget.used_bytes);
    text_count_field(text, "region_bytes", service->admission.quota.used[RESOURCE_REGION_BYTES]);
    text_count_field(text, "waiting_requests", service->admission.waiting_count);
    text_count_field(text, "device_memory_bytes", backend != NULL ? backend->ops->memory_bytes(backend) : 0);
    text_count_field(text, "uptime_ms", (clock_now_ns() - service->started_ns) / 1000000);
    add_by_name(text, registry_stats(service->registry));
}

const struct operation op_info = {.prepare = prepare_info, .write = write_info, .any_status = true};
const struct operation op_health = {.write = write_health, .any_status = true, .over_limit = true};
const struct operation op_stats = {.write = write_stats, .any_status = true};

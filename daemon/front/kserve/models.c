#include "daemon/front/kserve/models.h"

#include <inttypes.h>

#include "daemon/front/kserve/body.h"

/* Replies with the error if there is none. While starting, the answer is not yet known. */
static const struct matrix *find_model(struct visit *visit, const char *model) {
    struct service *service = visit->site->service;
    const struct catalog *catalog = service_catalog(service);
    const struct matrix *matrix = catalog_find(catalog, model);
    struct error error;
    if (matrix != NULL)
        return matrix;
    if (service_admits(service, &error))
        (void)error_set(&error, STATUS_UNKNOWN_MATRIX,
                        "there is no matrix \"%s\"; POST /v2/repository/index lists the %zu that there are",
                        model, catalog->count);
    visit_reply_error(visit, 0, &error);
    return NULL;
}

void models_server(struct visit *visit, const char *model) {
    (void)model;
    visit_reply_json(visit, MHD_HTTP_OK,
                     json_pack("{s:s, s:s, s:[s, s, s, s, s]}", "name", "matmuld", "version", MATMULD_RELEASE,
                               "extensions", "binary_tensor_data", "classification", "model_configuration",
                               "parameters", "statistics"));
}

void models_index(struct visit *visit, const char *model) {
    (void)model;
    struct service *service = visit->site->service;
    const struct catalog *catalog = service_catalog(service);
    json_t *index = json_array();
    for (size_t i = 0; i < catalog->count; i++)
        json_array_append_new(index, json_pack("{s:s, s:s, s:s}", "name", catalog->matrices[i]->name,
                                               "version", MODEL_VERSION, "state",
                                               service->status == HEALTH_READY ? "READY" : "UNAVAILABLE"));
    visit_reply_json(visit, MHD_HTTP_OK, index);
}

void models_ready(struct visit *visit, const char *model) {
    struct error error;
    if (!service_admits(visit->site->service, &error))
        visit_reply_error(visit, 0, &error);
    else if (find_model(visit, model) != NULL)
        visit_reply_json(visit, MHD_HTTP_OK, json_pack("{s:s, s:b}", "name", model, "ready", true));
}

static json_t *describe_tensor(const char *name, enum dtype dtype, uint32_t columns) {
    return json_pack("[{s:s, s:s, s:[i, I]}]", "name", name, "datatype", kserve_datatype(dtype), "shape", -1,
                     (json_int_t)columns);
}

void models_metadata(struct visit *visit, const char *model) {
    const struct matrix *matrix = find_model(visit, model);
    if (matrix == NULL)
        return;
    visit_reply_json(visit, MHD_HTTP_OK,
                     json_pack("{s:s, s:[s], s:s, s:o, s:o}", "name", model, "versions", MODEL_VERSION,
                               "platform", "matmuld", "inputs",
                               describe_tensor("A", matrix->dtype, matrix->k), "outputs",
                               describe_tensor("C", matrix->dtype, matrix->n)));
}

static json_t *configure_tensor(const char *name, enum dtype dtype, uint32_t columns) {
    return json_pack("[{s:s, s:s+, s:[I]}]", "name", name, "data_type", "TYPE_", kserve_datatype(dtype),
                     "dims", (json_int_t)columns);
}

/* The most rows of the matrix's dtype that limits.tensor_bytes admits, within Triton's 32 bits. */
static json_int_t max_batch_size(const struct matrix *matrix, uint64_t tensor_bytes) {
    uint64_t rows =
        tensor_bytes / dtype_bytes(matrix->dtype) / (matrix->n > matrix->k ? matrix->n : matrix->k);
    return rows < INT32_MAX ? (json_int_t)rows : INT32_MAX;
}

void models_config(struct visit *visit, const char *model) {
    const struct matrix *matrix = find_model(visit, model);
    if (matrix == NULL)
        return;
    const struct options *options = visit->site->service->options;
    visit_reply_json(visit, MHD_HTTP_OK,
                     json_pack("{s:s, s:s, s:s, s:I, s:o, s:o, s:{s:I}, s:{s:{s:o}, s:{s:s}}}", "name", model,
                               "platform", "matmuld", "backend", options->backend, "max_batch_size",
                               max_batch_size(matrix, options->limits.tensor_bytes), "input",
                               configure_tensor("A", matrix->dtype, matrix->k), "output",
                               configure_tensor("C", matrix->dtype, matrix->n), "dynamic_batching",
                               "max_queue_delay_microseconds", (json_int_t)options->batch.max_delay_us,
                               "parameters", "version", "string_value",
                               json_sprintf("%016" PRIx64, matrix->version), "label", "string_value",
                               matrix->label));
}

static json_t *duration(uint64_t count, uint64_t ns) {
    return json_pack("{s:I, s:I}", "count", (json_int_t)count, "ns", (json_int_t)ns);
}

/* The device gathers and scatters rows as part of a batch, so input and output take no time of their own. */
static json_t *model_statistics(const struct matrix *matrix) {
    struct stats_report report;
    stats_read_entry(matrix->model->stats, &report);
    uint64_t count = report.succeeded;
    return json_pack("{s:s, s:s, s:I, s:I, s:{s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o}}", "name", matrix->name,
                     "version", MODEL_VERSION, "inference_count", (json_int_t)report.rows, "execution_count",
                     (json_int_t)report.batches, "inference_stats", "success",
                     duration(count, report.request_ns), "fail", duration(report.errors, 0), "queue",
                     duration(count, report.queue_time.sum), "compute_input", duration(count, 0),
                     "compute_infer", duration(count, report.compute_ns), "compute_output",
                     duration(count, 0), "cache_hit", duration(0, 0), "cache_miss", duration(0, 0));
}

void models_statistics(struct visit *visit, const char *model) {
    const struct matrix *only = model != NULL ? find_model(visit, model) : NULL;
    if (model != NULL && only == NULL)
        return;
    json_t *list = json_array();
    if (only != NULL) {
        json_array_append_new(list, model_statistics(only));
    } else {
        const struct catalog *catalog = service_catalog(visit->site->service);
        for (size_t i = 0; i < catalog->count; i++)
            json_array_append_new(list, model_statistics(catalog->matrices[i]));
    }
    visit_reply_json(visit, MHD_HTTP_OK, json_pack("{s:o}", "model_stats", list));
}

#include "daemon/front/kserve/models.h"

#include <inttypes.h>

#include "daemon/front/kserve/body.h"

/* The one that the path names, or NULL. */
static const struct matrix *model_of(const struct exchange *exchange) {
    return request_choose_matrix(&(struct gemm_call){.matrix = exchange->frame.matrix},
                                 exchange_catalog(exchange));
}

/* While starting, the answer is not yet known. */
static bool find_model(struct exchange *exchange, struct error *error) {
    return model_of(exchange) != NULL ||
           (service_check_ready(exchange->session->service, error) &&
            error_set(error, STATUS_UNKNOWN_MATRIX,
                      "there is no matrix \"%s\"; POST /v2/repository/index lists the %zu that there are",
                      exchange->frame.matrix, exchange_catalog(exchange)->count));
}

static void write_server(struct exchange *exchange) {
    text_add_json(&exchange->reply,
                  json_pack("{s:s, s:s, s:[s, s, s, s, s]}", "name", "matmuld", "version", MATMULD_RELEASE,
                            "extensions", "binary_tensor_data", "classification", "model_configuration",
                            "parameters", "statistics"));
}

static void write_index(struct exchange *exchange) {
    struct service *service = exchange->session->service;
    const struct catalog *catalog = exchange_catalog(exchange);
    json_t *index = json_array();
    for (size_t i = 0; i < catalog->count; i++)
        json_array_append_new(index, json_pack("{s:s, s:s, s:s}", "name", catalog->matrices[i]->name,
                                               "version", MODEL_VERSION, "state",
                                               service->status == HEALTH_READY ? "READY" : "UNAVAILABLE"));
    text_add_json(&exchange->reply, index);
}

static void write_ready(struct exchange *exchange) {
    text_add_json(&exchange->reply, json_pack("{s:s, s:b}", "name", exchange->frame.matrix, "ready", true));
}

static json_t *describe_tensor(const char *name, enum dtype dtype, uint32_t columns) {
    return json_pack("[{s:s, s:s, s:[i, I]}]", "name", name, "datatype", kserve_datatype(dtype), "shape", -1,
                     (json_int_t)columns);
}

static void write_metadata(struct exchange *exchange) {
    const struct matrix *matrix = model_of(exchange);
    text_add_json(&exchange->reply,
                  json_pack("{s:s, s:[s], s:s, s:o, s:o}", "name", matrix->name, "versions", MODEL_VERSION,
                            "platform", "matmuld", "inputs", describe_tensor("A", matrix->dtype, matrix->k),
                            "outputs", describe_tensor("C", matrix->dtype, matrix->n)));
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

static void write_config(struct exchange *exchange) {
    const struct matrix *matrix = model_of(exchange);
    const struct options *options = exchange->session->service->options;
    text_add_json(&exchange->reply,
                  json_pack("{s:s, s:s, s:s, s:I, s:o, s:o, s:{s:I}, s:{s:{s:o}, s:{s:s}}}", "name",
                            matrix->name, "platform", "matmuld", "backend", options->backend,
                            "max_batch_size", max_batch_size(matrix, options->limits.tensor_bytes), "input",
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

static void write_statistics(struct exchange *exchange) {
    text_add_json(&exchange->reply,
                  json_pack("{s:[o]}", "model_stats", model_statistics(model_of(exchange))));
}

/* /v2/models/stats is also where a matrix named "stats" has its metadata, which has no other path. */
static void write_all_statistics(struct exchange *exchange) {
    if (model_of(exchange) != NULL) {
        write_metadata(exchange);
        return;
    }
    const struct catalog *catalog = exchange_catalog(exchange);
    json_t *list = json_array();
    for (size_t i = 0; i < catalog->count; i++)
        json_array_append_new(list, model_statistics(catalog->matrices[i]));
    text_add_json(&exchange->reply, json_pack("{s:o}", "model_stats", list));
}

const struct operation models_server = {.write = write_server, .any_status = true};
const struct operation models_index = {.write = write_index, .any_status = true};
const struct operation models_all_statistics = {.write = write_all_statistics, .any_status = true};
const struct operation models_ready = {.prepare = find_model, .write = write_ready};
const struct operation models_metadata = {.prepare = find_model, .write = write_metadata, .any_status = true};
const struct operation models_config = {.prepare = find_model, .write = write_config, .any_status = true};
const struct operation models_statistics = {
    .prepare = find_model, .write = write_statistics, .any_status = true};

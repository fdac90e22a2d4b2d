#include "daemon/front/kserve/infer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/front/http/http.h"
#include "daemon/front/json/document.h"
#include "daemon/front/kserve/compute.h"
#include "daemon/front/kserve/models.h"

enum { ONE_READ_BYTES = 64 << 10, UNCHARGED_PRODUCTS = 8 };

static bool append_to_a(struct inference *infer, const void *bytes, size_t count) {
    if (count > infer->a.bytes - infer->a_received)
        return error_set(&infer->error, STATUS_BAD_REQUEST,
                         "the body must end %" PRIu64 " bytes (binary_data_size) after its JSON, but goes on",
                         infer->body.binary_bytes);
    if (!tensor_reserve(&infer->a, infer->a_received + count, &infer->error))
        return false;
    tensor_write(&infer->a, infer->a_received, bytes, count);
    infer->a_received += count;
    return true;
}

static bool validate(struct inference *infer) {
    struct service *service = infer->site->service;
    const struct catalog *catalog = service_catalog(service);
    struct gemm_call *call = &infer->body.call;
    struct request *request = &infer->submission.request;
    call->matrix = infer->model;
    const struct matrix *matrix = catalog_find(catalog, infer->model);
    if (matrix != NULL && call->top_k > matrix->n)
        call->top_k = matrix->n; /* as Triton does */
    if (!request_validate(call, catalog, service->options->limits.tensor_bytes, request, &infer->error)) {
        request->matrix = NULL;
        return false;
    }
    enum dtype named = infer->body.named_dtype;
    if (named != DTYPE_F32 && named != request->matrix->dtype)
        return error_set(&infer->error, STATUS_DTYPE_MISMATCH,
                         "the input's datatype must be %s or FP32, got %s",
                         kserve_datatype(request->matrix->dtype), kserve_datatype(named));
    tensor_init(&infer->a, service->pool, request->rows, request->a_row_bytes);
    tensor_init(&infer->c, service->pool, request->rows, request->c_row_bytes);
    tensor_init(&infer->indices, service->pool, request->rows, request->indices_row_bytes);
    struct kserve_result result = inference_result(infer);
    uint64_t bytes = infer->a.bytes + infer->c.bytes + infer->indices.bytes +
                     kserve_response_capacity(&result) + inference_block_bytes(infer);
    bool more_to_come = infer->body.values == NULL && infer->a.bytes > ONE_READ_BYTES;
    if (!budget_could_hold(&service->budget, bytes + VISIT_BUFFER_BYTES, &infer->error))
        return false;
    if (!more_to_come || tensor_expect(&infer->a, bytes, &infer->error))
        return true;
    shed_learn(&infer->site->shed, MODELS_FOLDER, infer->model, (double)bytes / (double)infer->a.bytes,
               uv_now(service->loop));
    return false;
}

static void parse_json(struct errand *errand) {
    struct inference *infer = CONTAINER_OF(errand, struct inference, errand);
    if (kserve_body_parse(&infer->body, infer->json != NULL ? infer->json : "", infer->json_bytes,
                          &infer->site->service->budget, &infer->error))
        infer->error.status = STATUS_OK;
    inference_release_json(infer);
}

/* Leaves the request either valid or refused. */
static void use_json(struct inference *infer) {
    if (infer->error.status != STATUS_OK || !validate(infer) ||
        (infer->body.values != NULL && !append_to_a(infer, infer->body.values, infer->body.values_bytes)))
        inference_refuse(infer);
    kserve_body_release(&infer->body);
}

static void on_parsed(struct errand *errand) {
    struct inference *infer = CONTAINER_OF(errand, struct inference, errand);
    if (!inference_return(infer))
        return;
    use_json(infer);
    visit_resume(infer->visit);
}

static void end_json(struct inference *infer) {
    pool_make_way(infer->site->service->pool, DOCUMENT_GROWTH * infer->json_bytes);
    if (infer->json_bytes > DOCUMENT_LOOP_BYTES) {
        inference_leave(infer);
        errand_start(&infer->errand, &infer->site->service->errands, parse_json, on_parsed);
    } else {
        parse_json(&infer->errand);
        use_json(infer);
    }
}

static bool refuse_long_json(uint64_t limit, struct error *error) {
    return error_set(error, STATUS_TOO_LARGE,
                     "the body's JSON is over limits.line_bytes (%" PRIu64 "); send A as binary data", limit);
}

static bool append_to_json(struct inference *infer, const char *bytes, size_t count) {
    size_t needed = infer->json_bytes + count;
    if (needed > infer->json_limit)
        return refuse_long_json(infer->json_limit, &infer->error);
    if (needed > infer->json_capacity) {
        size_t capacity = 2 * needed < infer->json_limit ? 2 * needed : infer->json_limit;
        if (!inference_charge(infer, &infer->json_charged_bytes, capacity))
            return false;
        infer->json_capacity = capacity;
        char *json = realloc(infer->json, capacity);
        if (json == NULL)
            return budget_host_exhausted(&infer->error);
        infer->json = json;
    }
    memcpy(infer->json + infer->json_bytes, bytes, count);
    infer->json_bytes = needed;
    return true;
}

static bool is_reading(const struct inference *infer) {
    return !infer->away && infer->visit->turn.reply.code == 0;
}

/* The connection's buffer counts while the request lasts, but a few short ones need no memory for it. */
static bool charge_buffer(struct inference *infer, size_t count) {
    bool is_free = infer->site->products <= UNCHARGED_PRODUCTS &&
                   infer->visit->turn.received_bytes + count < ONE_READ_BYTES;
    return is_free || infer->visit_charged_bytes > 0 ||
           inference_charge(infer, &infer->visit_charged_bytes, VISIT_BUFFER_BYTES);
}

static size_t take_body(struct body_reader *reader, const char *bytes, size_t count) {
    struct inference *infer = CONTAINER_OF(reader, struct inference, reader);
    if (!charge_buffer(infer, count)) {
        inference_refuse(infer);
        return count;
    }
    size_t of_json = 0;
    if (infer->submission.request.matrix == NULL) {
        size_t missing = infer->json_limit - infer->json_bytes;
        of_json = infer->json_is_all || count < missing ? count : missing;
        if (!append_to_json(infer, bytes, of_json))
            inference_refuse(infer);
        else if (!infer->json_is_all && of_json == missing)
            end_json(infer);
    }
    if (of_json < count && is_reading(infer) && !append_to_a(infer, bytes + of_json, count - of_json))
        inference_refuse(infer);
    return infer->away ? of_json : count;
}

/* If there is no memory for them, the bytes come to take_body, which refuses. */
static bool find_room(struct body_reader *reader, struct body_room *room) {
    struct inference *infer = CONTAINER_OF(reader, struct inference, reader);
    *room = (struct body_room){&infer->a, infer->a_received};
    return infer->a_received < infer->a.bytes &&
           tensor_reserve(&infer->a, infer->a_received + 1, &infer->error);
}

static void on_filled(struct body_reader *reader, size_t count) {
    struct inference *infer = CONTAINER_OF(reader, struct inference, reader);
    infer->a_received += count;
    tensor_trim(&infer->a, infer->a_received);
}

static void end_body(struct body_reader *reader) {
    struct inference *infer = CONTAINER_OF(reader, struct inference, reader);
    if (infer->away)
        return;
    if (infer->submission.request.matrix == NULL && !infer->json_is_all) {
        (void)error_set(&infer->error, STATUS_BAD_REQUEST,
                        JSON_LENGTH_HEADER " is %" PRIu64 ", but the body has %zu bytes", infer->json_limit,
                        infer->json_bytes);
        inference_refuse(infer);
    } else if (infer->submission.request.matrix == NULL) {
        end_json(infer);
    }
    if (!is_reading(infer))
        return;
    if (infer->a_received == infer->a.bytes) {
        compute_begin(infer);
        return;
    }
    (void)error_set(&infer->error, STATUS_BAD_REQUEST,
                    "binary_data_size is %zu, but %zu bytes follow the JSON, whose length " JSON_LENGTH_HEADER
                    " must give",
                    infer->a.bytes, infer->a_received);
    inference_refuse(infer);
}

static void leave(struct body_reader *reader) {
    struct inference *infer = CONTAINER_OF(reader, struct inference, reader);
    infer->visit = NULL;
    if (infer->away)
        infer->flow.cancelled = true;
    else
        inference_destroy(infer);
}

static bool check_admission(const struct site *site, struct error *error) {
    if (!site->service->options->http.infer)
        return error_set(error, STATUS_FORBIDDEN, "inference over HTTP is off; set the option http.infer");
    if (site->products >= HTTP_PRODUCTS_MAX)
        return error_set(error, STATUS_OVERLOADED,
                         "%d HTTP requests are under way, which is the most there can be; try again shortly",
                         HTTP_PRODUCTS_MAX);
    return service_admits(site->service, error);
}

/* Gives the JSON's length, or 0 if the whole body is JSON. */
static bool check_headers(const struct visit *visit, uint64_t *json_bytes, struct error *error) {
    const struct option_limits *limits = &visit->site->service->options->limits;
    const char *encoding = visit_header(visit, MHD_HTTP_HEADER_CONTENT_ENCODING);
    if (encoding != NULL && strcmp(encoding, "identity") != 0)
        return error_set(error, STATUS_BAD_REQUEST,
                         "the body must not be compressed, got Content-Encoding: %.40s", encoding);
    const char *length = visit_header(visit, JSON_LENGTH_HEADER);
    if (length != NULL && (!visit_header_count(visit, JSON_LENGTH_HEADER, json_bytes) || *json_bytes == 0))
        return error_set(error, STATUS_BAD_REQUEST,
                         JSON_LENGTH_HEADER " must be a count above 0, got \"%.40s\"", length);
    uint64_t body_bytes = 0;
    (void)visit_header_count(visit, MHD_HTTP_HEADER_CONTENT_LENGTH, &body_bytes);
    if ((length != NULL ? *json_bytes : body_bytes) > limits->line_bytes)
        return refuse_long_json(limits->line_bytes, error);
    if (length != NULL && body_bytes > *json_bytes + limits->tensor_bytes)
        return error_set(error, STATUS_TOO_LARGE,
                         "a body of %" PRIu64 " bytes is over limits.tensor_bytes (%" PRIu64
                         "); send fewer rows",
                         body_bytes, limits->tensor_bytes);
    return true;
}

void infer_begin(struct visit *visit, const char *model) {
    struct site *site = visit->site;
    const struct option_limits *limits = &site->service->options->limits;
    visit->turn.body_limit_bytes += limits->line_bytes + limits->tensor_bytes;
    struct error error;
    uint64_t json_bytes = 0;
    struct inference *infer = NULL;
    if (check_admission(site, &error) && check_headers(visit, &json_bytes, &error)) {
        infer = inference_create(visit, model);
        if (infer == NULL)
            (void)budget_host_exhausted(&error);
    }
    if (infer == NULL) {
        request_count_refusal(&(struct gemm_call){.matrix = model}, service_catalog(site->service),
                              error.status);
        visit_reply_error(visit, 0, &error);
        return;
    }
    infer->reader = (struct body_reader){
        .take = take_body, .find_room = find_room, .filled = on_filled, .end = end_body, .leave = leave};
    infer->json_is_all = json_bytes == 0;
    infer->json_limit = json_bytes != 0 ? json_bytes : limits->line_bytes;
    visit->turn.reader = &infer->reader;
}

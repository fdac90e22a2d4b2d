#include "daemon/front/kserve/infer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/front/document.h"
#include "daemon/front/http/http.h"
#include "daemon/front/kserve/response.h"
#include "proto/clock.h"

#define JSON_LENGTH_HEADER "Inference-Header-Content-Length"

enum { LOOP_RESPONSE_BYTES = 16 << 10 }; /* a longer response is written off the loop thread */

struct infer {
    struct body_reader reader;
    struct site *site;
    struct visit *visit; /* NULL once it is over */
    char model[MATRIX_NAME_MAX + 2];
    bool away; /* another thread or the pool has it, and the visit is paused */
    struct error error;

    bool json_is_all; /* else `json_limit` is its length, and A may follow */
    uint64_t json_limit;
    char *json;
    size_t json_bytes, json_capacity;
    struct kserve_body body;

    struct request request; /* valid once it has a matrix */
    struct flow flow;
    struct tensor a, c, indices;
    size_t a_received;
    struct kserve_response response;
    size_t response_capacity;

    uv_work_t work;
    struct pool_waiter waiter;
    struct letter letter;
};

static struct budget *budget_of(const struct infer *infer) {
    return &infer->site->service->budget;
}

static void release_json(struct infer *infer) {
    free(infer->json);
    budget_give(budget_of(infer), BUDGET_BUFFERS, infer->json_capacity);
    infer->json = NULL;
    infer->json_capacity = 0;
}

static void release_buffers(struct infer *infer) {
    release_json(infer);
    kserve_body_release(&infer->body);
    tensor_release(&infer->a);
    tensor_release(&infer->c);
    tensor_release(&infer->indices);
    free(infer->response.text);
    budget_give(budget_of(infer), BUDGET_BUFFERS, infer->response_capacity);
    infer->response.text = NULL;
    infer->response_capacity = 0;
    if (infer->request.matrix != NULL)
        matrix_release(infer->request.matrix);
    infer->request.matrix = NULL;
}

static void destroy(struct infer *infer) {
    release_buffers(infer);
    infer->site->products--;
    free(infer);
}

static void count_refusal(struct site *site, const char *model, enum status status) {
    request_count_refusal(&(struct gemm_call){.matrix = model}, service_catalog(site->service), status);
}

/* Answers with `infer->error`. What was received goes at once, since skipping the rest may take long. */
static void refuse(struct infer *infer) {
    count_refusal(infer->site, infer->model, infer->error.status);
    release_buffers(infer);
    visit_reply_error(infer->visit, 0, &infer->error);
}

static void go_away(struct infer *infer) {
    infer->away = true;
    visit_pause(infer->visit);
}

/* False if nobody waits for it any longer, and then it may be gone. */
static bool come_back(struct infer *infer) {
    infer->away = false;
    if (infer->visit != NULL)
        return infer->visit->turn.code == 0;
    destroy(infer);
    return false;
}

static struct kserve_result result_of(const struct infer *infer) {
    return (struct kserve_result){&infer->body, &infer->request, &infer->c, &infer->indices};
}

static void write_response(uv_work_t *work) {
    struct infer *infer = CONTAINER_OF(work, struct infer, work);
    struct kserve_result result = result_of(infer);
    kserve_response_write(&result, &infer->response);
}

static void send_response(uv_work_t *work, int status) {
    (void)status;
    struct infer *infer = CONTAINER_OF(work, struct infer, work);
    if (!come_back(infer))
        return;
    struct kserve_response response = infer->response;
    infer->response.text = NULL;
    if (response.text == NULL) {
        (void)error_set(&infer->error, STATUS_OVERLOADED, "no memory for the response; try again shortly");
        refuse(infer);
        return;
    }
    bool binary = infer->body.binary_output;
    visit_reply(
        infer->visit, MHD_HTTP_OK, binary ? "application/octet-stream" : "application/json",
        (struct reply_body){response.text, response.text_bytes, response.c_follows ? &infer->c : NULL});
    char length[24];
    (void)snprintf(length, sizeof length, "%zu", response.json_bytes);
    if (binary)
        visit_add_header(infer->visit, JSON_LENGTH_HEADER, length);
    /* A slow reader must not keep a replaced matrix on the device. */
    matrix_release(infer->request.matrix);
    infer->request.matrix = NULL;
}

static void on_computed(struct letter *letter) {
    struct infer *infer = CONTAINER_OF(letter, struct infer, letter);
    if (!come_back(infer))
        return;
    if (infer->request.status != STATUS_OK) {
        request_explain(&infer->request, &infer->error);
        release_buffers(infer);
        visit_reply_error(infer->visit, 0, &infer->error);
        return;
    }
    tensor_release(&infer->a);
    go_away(infer);
    if (infer->response_capacity > LOOP_RESPONSE_BYTES) {
        (void)uv_queue_work(infer->site->service->loop, &infer->work, write_response, send_response);
    } else {
        write_response(&infer->work);
        send_response(&infer->work, 0);
    }
}

/* Engine thread. */
static void post_computed(struct request *request) {
    struct infer *infer = CONTAINER_OF(request, struct infer, request);
    mailbox_post(infer->site->service->mailbox, &infer->letter);
}

static void submit_once_registered(struct infer *infer) {
    struct service *service = infer->site->service;
    const struct tensor *tensors[] = {&infer->a, &infer->c, &infer->indices};
    enum pool_state state = POOL_REGISTERED;
    for (size_t i = 0; i < COUNT_OF(tensors) && state == POOL_REGISTERED; i++)
        state = tensor_state(tensors[i], &infer->error);
    if (state == POOL_REFUSED) {
        refuse(infer);
        return;
    }
    go_away(infer);
    if (state == POOL_REGISTERING)
        pool_wait(service->pool, &infer->waiter);
    else
        engine_submit(service->engine, &infer->request);
}

static void on_registered(struct pool_waiter *waiter) {
    struct infer *infer = CONTAINER_OF(waiter, struct infer, waiter);
    if (come_back(infer))
        submit_once_registered(infer);
}

static bool reserve_results(struct infer *infer) {
    struct kserve_result result = result_of(infer);
    uint64_t capacity = kserve_response_capacity(&result);
    if (!tensor_reserve(&infer->c, infer->c.bytes, &infer->error) ||
        !tensor_reserve(&infer->indices, infer->indices.bytes, &infer->error) ||
        !budget_take(budget_of(infer), BUDGET_BUFFERS, capacity, &infer->error))
        return false;
    infer->response_capacity = capacity;
    return true;
}

static void accept_request(struct infer *infer) {
    struct service *service = infer->site->service;
    if (!service_admits(service, &infer->error) || !reserve_results(infer)) {
        refuse(infer);
        return;
    }
    struct request *request = &infer->request;
    request->a = tensor_row_store(&infer->a);
    request->c = tensor_row_store(&infer->c);
    request->indices = tensor_row_store(&infer->indices);
    request->flow = &infer->flow;
    request->accepted_ns = clock_now_ns();
    request->done = post_computed;
    infer->letter.deliver = on_computed;
    infer->waiter.resume = on_registered;
    mailbox_stay_awake(service->mailbox, request->accepted_ns);
    visit_accept(infer->visit);
    submit_once_registered(infer);
}

static bool append_to_a(struct infer *infer, const void *bytes, size_t count) {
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

static bool validate(struct infer *infer) {
    struct service *service = infer->site->service;
    const struct catalog *catalog = service_catalog(service);
    struct gemm_call *call = &infer->body.call;
    struct request *request = &infer->request;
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
    struct kserve_result result = result_of(infer);
    return budget_could_hold(budget_of(infer),
                             infer->a.bytes + infer->c.bytes + infer->indices.bytes +
                                 kserve_response_capacity(&result),
                             &infer->error);
}

static void parse_json(uv_work_t *work) {
    struct infer *infer = CONTAINER_OF(work, struct infer, work);
    if (kserve_body_parse(&infer->body, infer->json != NULL ? infer->json : "", infer->json_bytes,
                          budget_of(infer), &infer->error))
        infer->error.status = STATUS_OK;
    release_json(infer);
}

/* Leaves the request either valid or refused. */
static void use_json(struct infer *infer) {
    if (infer->error.status != STATUS_OK || !validate(infer) ||
        (infer->body.values != NULL && !append_to_a(infer, infer->body.values, infer->body.values_bytes)))
        refuse(infer);
    kserve_body_release(&infer->body);
}

static void on_parsed(uv_work_t *work, int status) {
    (void)status;
    struct infer *infer = CONTAINER_OF(work, struct infer, work);
    if (!come_back(infer))
        return;
    use_json(infer);
    visit_resume(infer->visit);
}

static void end_json(struct infer *infer) {
    if (infer->json_bytes > DOCUMENT_LOOP_BYTES) {
        go_away(infer);
        (void)uv_queue_work(infer->site->service->loop, &infer->work, parse_json, on_parsed);
    } else {
        parse_json(&infer->work);
        use_json(infer);
    }
}

static bool refuse_long_json(uint64_t limit, struct error *error) {
    return error_set(error, STATUS_TOO_LARGE,
                     "the body's JSON is over limits.line_bytes (%" PRIu64 "); send A as binary data", limit);
}

static bool append_to_json(struct infer *infer, const char *bytes, size_t count) {
    size_t needed = infer->json_bytes + count;
    if (needed > infer->json_limit)
        return refuse_long_json(infer->json_limit, &infer->error);
    if (needed > infer->json_capacity) {
        size_t capacity = 2 * needed < infer->json_limit ? 2 * needed : infer->json_limit;
        if (!budget_take(budget_of(infer), BUDGET_BUFFERS, capacity - infer->json_capacity, &infer->error))
            return false;
        infer->json_capacity = capacity;
        char *json = realloc(infer->json, capacity);
        if (json == NULL)
            return error_set(&infer->error, STATUS_OVERLOADED, "no memory for the body; try again shortly");
        infer->json = json;
    }
    memcpy(infer->json + infer->json_bytes, bytes, count);
    infer->json_bytes = needed;
    return true;
}

static bool is_reading(const struct infer *infer) {
    return !infer->away && infer->visit->turn.code == 0;
}

static size_t take_body(struct body_reader *reader, const char *bytes, size_t count) {
    struct infer *infer = CONTAINER_OF(reader, struct infer, reader);
    size_t of_json = 0;
    if (infer->request.matrix == NULL) {
        size_t missing = infer->json_limit - infer->json_bytes;
        of_json = infer->json_is_all || count < missing ? count : missing;
        if (!append_to_json(infer, bytes, of_json))
            refuse(infer);
        else if (!infer->json_is_all && of_json == missing)
            end_json(infer);
    }
    if (of_json < count && is_reading(infer) && !append_to_a(infer, bytes + of_json, count - of_json))
        refuse(infer);
    return infer->away ? of_json : count;
}

static void end_body(struct body_reader *reader) {
    struct infer *infer = CONTAINER_OF(reader, struct infer, reader);
    if (infer->away)
        return;
    if (infer->request.matrix == NULL && !infer->json_is_all) {
        (void)error_set(&infer->error, STATUS_BAD_REQUEST,
                        JSON_LENGTH_HEADER " is %" PRIu64 ", but the body has %zu bytes", infer->json_limit,
                        infer->json_bytes);
        refuse(infer);
    } else if (infer->request.matrix == NULL) {
        end_json(infer);
    }
    if (!is_reading(infer))
        return;
    if (infer->a_received == infer->a.bytes) {
        accept_request(infer);
        return;
    }
    (void)error_set(&infer->error, STATUS_BAD_REQUEST,
                    "binary_data_size is %zu, but %zu bytes follow the JSON, whose length " JSON_LENGTH_HEADER
                    " must give",
                    infer->a.bytes, infer->a_received);
    refuse(infer);
}

static void leave(struct body_reader *reader) {
    struct infer *infer = CONTAINER_OF(reader, struct infer, reader);
    infer->visit = NULL;
    if (infer->away)
        infer->flow.cancelled = true;
    else
        destroy(infer);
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
    struct error error = {.status = STATUS_OVERLOADED, .message = "no memory for the request"};
    uint64_t json_bytes = 0;
    struct infer *infer = NULL;
    if (check_admission(site, &error) && check_headers(visit, &json_bytes, &error))
        infer = calloc(1, sizeof *infer);
    if (infer == NULL) {
        count_refusal(site, model, error.status);
        visit_reply_error(visit, 0, &error);
        return;
    }
    infer->reader = (struct body_reader){.take = take_body, .end = end_body, .leave = leave};
    infer->site = site;
    infer->visit = visit;
    infer->json_is_all = json_bytes == 0;
    infer->json_limit = json_bytes != 0 ? json_bytes : limits->line_bytes;
    (void)snprintf(infer->model, sizeof infer->model, "%s", model);
    visit->turn.reader = &infer->reader;
    site->products++;
}

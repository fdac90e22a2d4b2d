#include "daemon/front/ops/gemm.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/front/ops/ops.h"
#include "daemon/front/shm/shm_object.h"
#include "proto/clock.h"

enum { LOOP_VALUES = 16 << 10 }; /* more are narrowed off the loop thread */

/* f64 rows reach the engine as f32, but the result has the type that the client named for them. */
static void describe_narrowed(const struct frame *frame, const struct matrix *matrix,
                              struct gemm_call *call) {
    if (call->rows == 0 && !frame_has(frame, FIELD_SHAPE))
        call->columns = matrix->k;
    if (frame->dtype != DTYPE_NONE && !dtype_goes_with(frame->dtype, matrix->dtype))
        return; /* for the validator to refuse */
    call->dtype = DTYPE_F32;
    if (call->out_dtype == DTYPE_NONE && call->top_k == 0 && call->reduce == REDUCE_NONE)
        call->out_dtype = frame->dtype;
}

static bool validate(struct exchange *exchange, struct error *error) {
    struct gemm *gemm = exchange->task;
    struct service *service = exchange->session->service;
    const struct catalog *catalog = exchange_catalog(exchange);
    const struct frame *frame = &exchange->frame;
    struct gemm_call call = {.matrix = frame_has(frame, FIELD_MATRIX) ? frame->matrix : NULL,
                             .label = frame_has(frame, FIELD_LABEL) ? frame->label : NULL,
                             .rows = frame->shape[0],
                             .columns = frame->shape[1],
                             .dtype = frame->dtype,
                             .out_dtype = frame->out_dtype,
                             .top_k = frame->top_k,
                             .reduce = frame->reduce,
                             .timeout_us = frame->timeout_us};
    call.has_version = frame_has(frame, FIELD_VERSION) && version_parse(frame->version, &call.version);
    const struct matrix *matrix =
        gemm->rows_form != ROWS_AS_STATED ? request_choose_matrix(&call, catalog) : NULL;
    if (matrix != NULL)
        describe_narrowed(frame, matrix, &call);
    if (!request_validate(&call, catalog, service->options->limits.tensor_bytes, &gemm->request, error))
        return false;
    matrix = gemm->request.matrix;
    matrix_release(gemm->request.matrix); /* the catalog has it until the request is prepared again */
    if (frame_has(frame, FIELD_VERSION) && !call.has_version)
        return error_set(error, STATUS_VERSION_MISMATCH,
                         "matrix \"%s\" has version %016" PRIx64 ", not \"%s\"", matrix->name,
                         matrix->version, frame->version);
    return true;
}

void gemm_describe_tensors(struct exchange *exchange) {
    const struct gemm *gemm = exchange->task;
    const struct request *request = &gemm->request;
    struct reservation *memory = &exchange->memory;
    if (!frame_has(&exchange->frame, FIELD_IN))
        tensor_describe(&memory->body, request->rows,
                        request->a_row_bytes * (gemm->rows_form == ROWS_F64_IN_BODY ? 2 : 1));
    if (!frame_has(&exchange->frame, FIELD_OUT)) {
        tensor_describe(&memory->results[0], request->rows, request->c_row_bytes);
        tensor_describe(&memory->results[1], request->rows, request->indices_row_bytes);
    }
}

bool gemm_prepare(struct exchange *exchange, struct error *error) {
    const struct gemm *gemm = exchange->task;
    const struct request *request = &gemm->request;
    if (!validate(exchange, error))
        return false;
    gemm_describe_tensors(exchange);
    if (gemm->rows_form != ROWS_AS_STATED)
        exchange->work_bytes = request->a_row_bytes + request->rows * sizeof *gemm->exponents;
    return true;
}

static void on_computed(struct loop_task *posted) {
    struct exchange *exchange = CONTAINER_OF(posted, struct exchange, posted);
    const struct request *request = &((struct gemm *)exchange->task)->request;
    struct error error;
    loop_queue_stay_awake(&exchange->session->service->loop_queue, clock_now_ns());
    if (request->status != STATUS_OK)
        request_explain(request, &error);
    exchange_complete(exchange, request->status != STATUS_OK ? &error : NULL);
}

/* Engine thread. */
static void post_computed(struct request *request) {
    struct gemm *gemm = CONTAINER_OF(request, struct gemm, request);
    loop_queue_post(gemm->loop_queue, &gemm->exchange->posted);
}

static void submit(struct exchange *exchange) {
    struct service *service = exchange->session->service;
    struct gemm *gemm = exchange->task;
    gemm->loop_queue = &service->loop_queue;
    gemm->request.flow = &exchange->session->flow;
    gemm->request.accepted_ns = clock_now_ns();
    gemm->request.done = post_computed;
    exchange->posted.run = on_computed;
    exchange->counted = true;
    loop_queue_stay_awake(&service->loop_queue, gemm->request.accepted_ns);
    engine_submit(service->engine, &gemm->request);
}

static void narrow_rows(struct work_item *work) {
    gemm_narrow_rows(CONTAINER_OF(work, struct exchange, work)->task);
}

static void on_narrowed(struct work_item *work) {
    struct exchange *exchange = CONTAINER_OF(work, struct exchange, work);
    const struct gemm *gemm = exchange->task;
    if (gemm->bad_row == gemm->request.rows) {
        submit(exchange);
        return;
    }
    struct error error;
    error_set(&error, STATUS_BAD_REQUEST,
              "row %" PRIu64 " of A overflows f32 or is too small for it, and only a result in f64 with no "
              "epilogue or logsumexp can be scaled back; bring the row into range",
              gemm->bad_row);
    exchange_complete(exchange, &error);
}

static bool start_narrowing(struct exchange *exchange, struct error *error) {
    struct gemm *gemm = exchange->task;
    const struct request *request = &gemm->request;
    bool scales = gemm->wide_result && !request->matrix->normalize && request->matrix->epilogue == NULL &&
                  request->options.reduce != REDUCE_LOGSUMEXP && request->rows > 0;
    gemm->narrowed = malloc(request->a_row_bytes);
    gemm->exponents = scales ? calloc(request->rows, sizeof *gemm->exponents) : NULL;
    if (gemm->narrowed == NULL || (scales && gemm->exponents == NULL))
        return budget_host_exhausted(error);
    if (request->rows * request->matrix->k > LOOP_VALUES) {
        work_start(&exchange->work, &exchange->session->service->json_work, narrow_rows, on_narrowed);
    } else {
        narrow_rows(&exchange->work);
        on_narrowed(&exchange->work);
    }
    return true;
}

bool gemm_run(struct exchange *exchange, struct error *error) {
    struct gemm *gemm = exchange->task;
    struct request *request = &gemm->request;
    const struct frame *frame = &exchange->frame;
    const struct frame_range *in = frame_has(frame, FIELD_IN) ? &frame->in : NULL;
    const struct frame_range *out = frame_has(frame, FIELD_OUT) ? &frame->out : NULL;
    request->a = tensor_row_store(&exchange->memory.body);
    request->c = tensor_row_store(&exchange->memory.results[0]);
    request->indices = tensor_row_store(&exchange->memory.results[1]);
    if ((in != NULL || out != NULL) &&
        !shm_hold_ranges(exchange->session, in, out, request, gemm->regions, error))
        return false;
    matrix_retain(request->matrix);
    gemm->exchange = exchange;
    if (gemm->rows_form != ROWS_AS_STATED)
        return start_narrowing(exchange, error);
    submit(exchange);
    return true;
}

void gemm_release(struct exchange *exchange) {
    struct gemm *gemm = exchange->task;
    if (gemm->exchange != NULL)
        matrix_release(gemm->request.matrix);
    shm_release_region(gemm->regions[0]);
    shm_release_region(gemm->regions[1]);
    free(gemm->decoded);
    free(gemm->narrowed);
    free(gemm->exponents);
}

/* The socket's own steps. */

static bool answers_in_json(const struct frame *frame) {
    return frame_has(frame, FIELD_A) && !frame_has(frame, FIELD_OUT);
}

static bool decode(struct exchange *exchange, const json_t *header, struct error *error) {
    const struct frame *frame = &exchange->frame;
    ((struct gemm *)exchange->task)->wide_result =
        answers_in_json(frame) && frame->dtype == DTYPE_NONE && frame->out_dtype == DTYPE_NONE;
    return frame_check_source(frame, error) &&
           (!frame_has(frame, FIELD_A) || gemm_decode_a(exchange, json_object_get(header, "a"), error));
}

static bool prepare(struct exchange *exchange, struct error *error) {
    if (!gemm_prepare(exchange, error))
        return false;
    if (answers_in_json(&exchange->frame))
        exchange->reply_bytes = gemm_rows_bound(exchange->task);
    else
        exchange->sends_results = !frame_has(&exchange->frame, FIELD_OUT);
    return true;
}

static void write_reply(struct exchange *exchange) {
    const struct request *request = &((struct gemm *)exchange->task)->request;
    struct text *text = &exchange->reply;
    text_shape_field(text, request->rows, product_columns(&request->options, request->matrix->n));
    text_string_field(text, "dtype", dtype_name(request->options.out_dtype));
    text_version_field(text, request->matrix->version);
    if (request->matrix->label[0] != '\0')
        text_string_field(text, "label", request->matrix->label);
    if (answers_in_json(&exchange->frame))
        gemm_write_rows(exchange->task, text);
    else if (exchange->sends_results)
        text_count_field(text, "bytes", request->rows * (request->c_row_bytes + request->indices_row_bytes));
}

const struct operation op_gemm = {.task_bytes = sizeof(struct gemm),
                                  .decode = decode,
                                  .prepare = prepare,
                                  .run = gemm_run,
                                  .write = write_reply,
                                  .release = gemm_release,
                                  .on_device = true};

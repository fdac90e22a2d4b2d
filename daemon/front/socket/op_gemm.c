/* gemm: check the header, take in A, reserve the result, go to the engine, and come back to answer. */
#include <inttypes.h>

#include "daemon/front/shm/tenant.h"
#include "daemon/front/socket/connection.h"
#include "daemon/front/socket/json_rows.h"
#include "daemon/front/socket/ops.h"
#include "daemon/front/submission.h"
#include "proto/clock.h"

enum {
    HEADER_BYTES = 1024,    /* the most that a reply's fields take, but for the id and JSON rows */
    LOOP_JSON_BYTES = 2048, /* a longer JSON result is written off the loop thread */
};

struct gemm {
    struct submission submission;
    struct exchange *exchange;
    struct frame frame;
    struct gemm_call call; /* points into `frame` */
    struct tenant_hold hold;
    struct errand errand;
};

static struct service *service_of(const struct gemm *gemm) {
    return gemm->exchange->connection->service;
}

static bool answers_in_json(const struct gemm *gemm) {
    return frame_has(&gemm->frame, FIELD_A) && !frame_has(&gemm->frame, FIELD_OUT);
}

static void release(struct exchange *exchange) {
    struct gemm *gemm = exchange->task;
    tenant_release(&gemm->hold);
    if (gemm->submission.request.matrix != NULL)
        matrix_release(gemm->submission.request.matrix);
    gemm->submission.request.matrix = NULL;
}

static void refuse(struct gemm *gemm, const struct error *error) {
    request_count_refusal(&gemm->call, service_catalog(service_of(gemm)), error->status);
    exchange_fail(gemm->exchange, error);
}

static void write_reply(struct gemm *gemm) {
    struct exchange *exchange = gemm->exchange;
    const struct request *request = &gemm->submission.request;
    struct text *text = exchange_succeed(exchange);
    text_shape_field(text, request->rows, product_columns(&request->options, request->matrix->n));
    text_string_field(text, "dtype", dtype_name(request->options.out_dtype));
    text_version_field(text, request->matrix->version);
    if (request->matrix->label[0] != '\0')
        text_string_field(text, "label", request->matrix->label);
    if (answers_in_json(gemm))
        json_rows_write(text, request, &exchange->results[0], &exchange->results[1]);
    else if (!frame_has(&gemm->frame, FIELD_OUT))
        text_count_field(text, "bytes", exchange->result_bytes);
}

static void answer(struct gemm *gemm) {
    struct exchange *exchange = gemm->exchange;
    if (answers_in_json(gemm)) {
        tensor_release(&exchange->results[0]);
        tensor_release(&exchange->results[1]);
    }
    release(exchange);
    exchange_answer(exchange);
}

static void write_on_worker(struct errand *errand) {
    write_reply(CONTAINER_OF(errand, struct gemm, errand));
}

static void on_written(struct errand *errand) {
    struct gemm *gemm = CONTAINER_OF(errand, struct gemm, errand);
    if (exchange_return(gemm->exchange))
        answer(gemm);
}

static void on_computed(struct letter *letter) {
    struct gemm *gemm = CONTAINER_OF(letter, struct gemm, submission.letter);
    struct exchange *exchange = gemm->exchange;
    if (!exchange_return(exchange))
        return;
    mailbox_stay_awake(service_of(gemm)->mailbox, clock_now_ns());
    if (gemm->submission.request.status != STATUS_OK) {
        struct error error;
        request_explain(&gemm->submission.request, &error);
        exchange_fail(exchange, &error);
        return;
    }
    exchange->awaits_device = false;
    tensor_release(&exchange->payload);
    if (answers_in_json(gemm) && json_rows_bound(&gemm->submission.request) > LOOP_JSON_BYTES) {
        exchange_leave(exchange);
        errand_start(&gemm->errand, &service_of(gemm)->errands, write_on_worker, on_written);
        return;
    }
    write_reply(gemm);
    answer(gemm);
}

static void submit(struct gemm *gemm) {
    struct exchange *exchange = gemm->exchange;
    struct submission_tensors tensors = {{&exchange->payload, &exchange->results[0], &exchange->results[1]}};
    struct error error;
    if (submission_send(&gemm->submission, service_of(gemm), tensors, &error))
        exchange_leave(exchange);
    else
        refuse(gemm, &error);
}

static void on_pool_registered(struct pool_waiter *waiter) {
    struct gemm *gemm = CONTAINER_OF(waiter, struct gemm, submission.waiter);
    if (exchange_return(gemm->exchange))
        submit(gemm);
}

static uint64_t memory_needed(const struct gemm *gemm) {
    const struct request *request = &gemm->submission.request;
    uint64_t bytes = frame_has(&gemm->frame, FIELD_IN) ? 0 : request->rows * request->a_row_bytes;
    if (!frame_has(&gemm->frame, FIELD_OUT))
        bytes += request->rows * (request->c_row_bytes + request->indices_row_bytes);
    return bytes + (answers_in_json(gemm) ? json_rows_bound(request) : 0);
}

static bool validate(struct gemm *gemm, struct error *error) {
    struct service *service = service_of(gemm);
    struct request *request = &gemm->submission.request;
    if (!service_admits(service, error) ||
        !request_validate(&gemm->call, service_catalog(service), service->options->limits.tensor_bytes,
                          request, error)) {
        request->matrix = NULL;
        return false;
    }
    if (frame_has(&gemm->frame, FIELD_VERSION) && !gemm->call.has_version)
        return error_set(error, STATUS_VERSION_MISMATCH,
                         "matrix \"%s\" has version %016" PRIx64 ", not \"%s\"", request->matrix->name,
                         request->matrix->version, gemm->frame.version);

    return budget_could_hold(&service->budget, memory_needed(gemm), error);
}

static bool place_in_regions(struct gemm *gemm, struct error *error) {
    bool has_in = frame_has(&gemm->frame, FIELD_IN), has_out = frame_has(&gemm->frame, FIELD_OUT);
    if (!has_in && !has_out)
        return true;
    struct region_range in = ops_range(gemm->frame.in), out = ops_range(gemm->frame.out);
    struct tenant *tenant = ops_tenant(gemm->exchange, error);
    return tenant != NULL && tenant_place(tenant, has_in ? &in : NULL, has_out ? &out : NULL,
                                          &gemm->submission.request, &gemm->hold, error);
}

static bool reserve_results(struct gemm *gemm, struct error *error) {
    struct exchange *exchange = gemm->exchange;
    struct request *request = &gemm->submission.request;
    struct tensor *c = &exchange->results[0], *indices = &exchange->results[1];
    tensor_init(c, service_of(gemm)->pool, request->rows, request->c_row_bytes);
    tensor_init(indices, service_of(gemm)->pool, request->rows, request->indices_row_bytes);
    if (!tensor_reserve(c, c->bytes, error) || !tensor_reserve(indices, indices->bytes, error))
        return false;
    request->c = tensor_row_store(c);
    request->indices = tensor_row_store(indices);
    if (answers_in_json(gemm))
        return exchange_reserve_line(exchange, HEADER_BYTES + json_rows_bound(request), error);
    exchange->result_bytes = c->bytes + indices->bytes;
    return true;
}

static void accept_gemm(struct exchange *exchange) {
    struct gemm *gemm = exchange->task;
    struct request *request = &gemm->submission.request;
    struct error error;
    tensor_arrived(&exchange->payload);
    if ((request->matrix == NULL && !validate(gemm, &error)) || !place_in_regions(gemm, &error) ||
        (!frame_has(&gemm->frame, FIELD_OUT) && !reserve_results(gemm, &error))) {
        refuse(gemm, &error);
        return;
    }
    if (!frame_has(&gemm->frame, FIELD_IN))
        request->a = tensor_row_store(&exchange->payload);
    submission_accept(&gemm->submission, service_of(gemm), &exchange->connection->flow);
    exchange->accepted = exchange->awaits_device = true;
    exchange_weigh(exchange);
    submit(gemm);
}

static void describe_call(struct gemm *gemm) {
    const struct frame *frame = &gemm->frame;
    struct gemm_call *call = &gemm->call;
    *call = (struct gemm_call){.matrix = frame_has(frame, FIELD_MATRIX) ? frame->matrix : NULL,
                               .label = frame_has(frame, FIELD_LABEL) ? frame->label : NULL,
                               .rows = frame->shape[0],
                               .columns = frame->shape[1],
                               .dtype = frame->dtype,
                               .out_dtype = frame->out_dtype,
                               .top_k = frame->top_k,
                               .reduce = frame->reduce,
                               .timeout_us = frame->timeout_us};
    call->has_version = version_parse(frame->version, &call->version);
    if (!frame_has(frame, FIELD_A))
        return;

    /* JSON rows are f32. A dtype that the matrix does not take is left for the validator to refuse. */
    const struct matrix *matrix = request_choose_matrix(call, service_catalog(service_of(gemm)));
    if (matrix == NULL || call->dtype == DTYPE_NONE || call->dtype == matrix->dtype)
        call->dtype = DTYPE_F32;
    if (matrix != NULL && call->rows == 0 && !frame_has(frame, FIELD_SHAPE))
        call->columns = matrix->k;
}

static bool take_json_rows(struct tensor *a, const struct line *line, struct error *error) {
    if (!tensor_reserve(a, line->value_bytes, error))
        return false;
    tensor_write(a, 0, line->values, line->value_bytes);
    return true;
}

void op_gemm(struct exchange *exchange, const struct line *line) {
    struct gemm *gemm = exchange_make_task(exchange, sizeof *gemm);
    if (gemm == NULL)
        return;
    *gemm = (struct gemm){.submission = {.waiter.resume = on_pool_registered, .letter.deliver = on_computed},
                          .exchange = exchange,
                          .frame = line->frame};
    exchange->release = release;
    exchange->accept = accept_gemm;
    describe_call(gemm);

    bool more_to_come = gemm->frame.bytes > read_buffer_bytes(&exchange->connection->reader.buffer);
    struct error error;
    if (!frame_check_source(&gemm->frame, &error) || !validate(gemm, &error)) {
        refuse(gemm, &error);
        return;
    }
    if (!frame_has(&gemm->frame, FIELD_IN))
        tensor_init(&exchange->payload, service_of(gemm)->pool, gemm->submission.request.rows,
                    gemm->submission.request.a_row_bytes);
    if (!take_json_rows(&exchange->payload, line, &error) ||
        (more_to_come && !tensor_expect(&exchange->payload, memory_needed(gemm), &error)))
        refuse(gemm, &error);
    else if (more_to_come)
        release(exchange); /* a payload still to come holds no matrix: it is checked again when it is here */
}

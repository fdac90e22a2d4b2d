#include "daemon/front/kserve/compute.h"

enum { LOOP_RESPONSE_BYTES = 16 << 10 };

static void write_response(struct errand *errand) {
    struct inference *infer = CONTAINER_OF(errand, struct inference, errand);
    struct kserve_result result = inference_result(infer);
    kserve_response_write(&result, &infer->response);
}

static void send_response(struct errand *errand) {
    struct inference *infer = CONTAINER_OF(errand, struct inference, errand);
    if (!inference_return(infer))
        return;
    struct kserve_response response = infer->response;
    infer->response.text = NULL;
    if (response.text == NULL) {
        (void)budget_host_exhausted(&infer->error);
        inference_refuse(infer);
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
    matrix_release(infer->submission.request.matrix);
    infer->submission.request.matrix = NULL;
}

static void on_computed(struct letter *letter) {
    struct inference *infer = CONTAINER_OF(letter, struct inference, submission.letter);
    if (!inference_return(infer))
        return;
    if (infer->submission.request.status != STATUS_OK) {
        request_explain(&infer->submission.request, &infer->error);
        inference_release(infer);
        visit_reply_error(infer->visit, 0, &infer->error);
        return;
    }
    tensor_release(&infer->a);
    inference_leave(infer);
    if (infer->response_charged_bytes > LOOP_RESPONSE_BYTES) {
        errand_start(&infer->errand, &infer->site->service->errands, write_response, send_response);
    } else {
        write_response(&infer->errand);
        send_response(&infer->errand);
    }
}

static void submit(struct inference *infer) {
    struct submission_tensors tensors = {{&infer->a, &infer->c, &infer->indices}};
    if (submission_send(&infer->submission, infer->site->service, tensors, &infer->error))
        inference_leave(infer);
    else
        inference_refuse(infer);
}

static void on_registered(struct pool_waiter *waiter) {
    struct inference *infer = CONTAINER_OF(waiter, struct inference, submission.waiter);
    if (inference_return(infer))
        submit(infer);
}

static bool reserve_results(struct inference *infer) {
    struct kserve_result result = inference_result(infer);
    return tensor_reserve(&infer->c, infer->c.bytes, &infer->error) &&
           tensor_reserve(&infer->indices, infer->indices.bytes, &infer->error) &&
           inference_charge(infer, &infer->response_charged_bytes, kserve_response_capacity(&result)) &&
           inference_charge(infer, &infer->visit_charged_bytes,
                            infer->visit_charged_bytes + inference_block_bytes(infer));
}

void compute_begin(struct inference *infer) {
    struct service *service = infer->site->service;
    tensor_arrived(&infer->a);
    if (!service_admits(service, &infer->error) || !reserve_results(infer)) {
        inference_refuse(infer);
        return;
    }
    struct request *request = &infer->submission.request;
    request->a = tensor_row_store(&infer->a);
    request->c = tensor_row_store(&infer->c);
    request->indices = tensor_row_store(&infer->indices);
    infer->submission.letter.deliver = on_computed;
    infer->submission.waiter.resume = on_registered;
    submission_accept(&infer->submission, service, &infer->flow);
    visit_accept(infer->visit);
    submit(infer);
}

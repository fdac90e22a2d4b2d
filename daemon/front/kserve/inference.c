#include "daemon/front/kserve/inference.h"

#include <stdlib.h>

enum { FREE_BYTES = 8 << 10 };

struct inference *inference_create(struct visit *visit, const char *model) {
    struct inference *infer = calloc(1, sizeof *infer);
    if (infer == NULL)
        return NULL;
    infer->site = visit->site;
    infer->visit = visit;
    (void)snprintf(infer->model, sizeof infer->model, "%s", model);
    visit->site->products++;
    return infer;
}

void inference_destroy(struct inference *infer) {
    inference_release(infer);
    infer->site->products--;
    free(infer);
}

bool inference_charge(struct inference *infer, size_t *charged_bytes, uint64_t bytes) {
    if (bytes <= FREE_BYTES)
        return true;
    pool_make_way(infer->site->service->pool, bytes - *charged_bytes);
    if (!budget_take(&infer->site->service->budget, BUDGET_BUFFERS, bytes - *charged_bytes, &infer->error))
        return false;
    *charged_bytes = bytes;
    return true;
}

size_t inference_block_bytes(const struct inference *infer) {
    struct kserve_result result = inference_result(infer);
    return visit_block_bytes(infer->site, kserve_response_capacity(&result) + infer->c.bytes);
}

static void free_charged(struct inference *infer, char **buffer, size_t *charged_bytes) {
    free(*buffer);
    budget_give(&infer->site->service->budget, BUDGET_BUFFERS, *charged_bytes);
    *buffer = NULL;
    *charged_bytes = 0;
}

void inference_release_json(struct inference *infer) {
    free_charged(infer, &infer->json, &infer->json_charged_bytes);
}

void inference_release(struct inference *infer) {
    inference_release_json(infer);
    kserve_body_release(&infer->body);
    tensor_release(&infer->a);
    tensor_release(&infer->c);
    tensor_release(&infer->indices);
    free_charged(infer, &infer->response.text, &infer->response_charged_bytes);
    budget_give(&infer->site->service->budget, BUDGET_BUFFERS, infer->visit_charged_bytes);
    infer->visit_charged_bytes = 0;
    if (infer->submission.request.matrix != NULL)
        matrix_release(infer->submission.request.matrix);
    infer->submission.request.matrix = NULL;
}

void inference_refuse(struct inference *infer) {
    request_count_refusal(&(struct gemm_call){.matrix = infer->model}, service_catalog(infer->site->service),
                          infer->error.status);
    inference_release(infer);
    visit_reply_error(infer->visit, 0, &infer->error);
}

void inference_leave(struct inference *infer) {
    infer->away = true;
    visit_pause(infer->visit);
}

bool inference_return(struct inference *infer) {
    infer->away = false;
    if (infer->visit != NULL)
        return infer->visit->turn.reply.code == 0;
    inference_destroy(infer);
    return false;
}

struct kserve_result inference_result(const struct inference *infer) {
    return (struct kserve_result){&infer->body, &infer->submission.request, &infer->c, &infer->indices};
}

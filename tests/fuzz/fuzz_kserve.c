/* The input is the JSON of a KServe inference request. Whatever it takes from the budget must come back. */
#include "daemon/front/kserve/body.h"
#include "tests/fuzz/fuzz.h"

enum { BUDGET_BYTES = 1 << 20 };

static void require_consistent(const struct kserve_body *body) {
    const struct gemm_call *call = &body->call;
    REQUIRE(memchr(body->id, '\0', sizeof body->id) != NULL);
    REQUIRE(call->label == NULL || strlen(call->label) <= MATRIX_LABEL_MAX);
    REQUIRE(call->dtype != DTYPE_NONE && call->dtype <= DTYPE_F32);
    double bytes = (double)call->rows * (double)call->columns * (double)dtype_bytes(call->dtype);
    if (body->values != NULL)
        REQUIRE(call->dtype == DTYPE_F32 && bytes <= (double)body->values_bytes);
    else
        REQUIRE((double)body->binary_bytes >= bytes * (1 - 1e-9) &&
                (double)body->binary_bytes <= bytes * (1 + 1e-9));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct budget budget;
    budget_init(&budget, BUDGET_BYTES, BUDGET_BYTES);
    struct kserve_body body = {0};
    struct error error = {0};
    if (kserve_body_parse(&body, (const char *)data, size, &budget, &error))
        require_consistent(&body);
    else
        fuzz_require_explained(&error);
    kserve_body_release(&body);
    REQUIRE(budget.used_bytes == 0);
    return 0;
}

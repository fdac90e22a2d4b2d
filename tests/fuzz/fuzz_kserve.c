/* The input is the JSON of a KServe inference request. The rows that it brings or announces fit its shape. */
#include "daemon/front/json/document.h"
#include "daemon/front/kserve/body.h"
#include "tests/fuzz/fuzz.h"

static void require_consistent(const struct exchange *exchange, const struct gemm *gemm) {
    const struct frame *frame = &exchange->frame;
    REQUIRE(memchr(frame->id.text, '\0', sizeof frame->id.text) != NULL);
    REQUIRE(strlen(frame->label) <= MATRIX_LABEL_MAX);
    REQUIRE(frame->dtype <= DTYPE_F32 && (frame->dtype != DTYPE_NONE || gemm->rows_form != ROWS_AS_STATED));
    size_t value_bytes = gemm->rows_form == ROWS_AS_STATED ? dtype_bytes(frame->dtype) : sizeof(double);
    double wanted = (double)frame->shape[0] * (double)frame->shape[1] * (double)value_bytes;
    double given = (double)(gemm->rows_form == ROWS_F64_DECODED ? exchange->decoded_bytes : frame->bytes);
    REQUIRE(given >= wanted * (1 - 1e-9) && given <= wanted * (1 + 1e-9));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct inference inference = {0};
    struct exchange exchange = {.task = &inference};
    struct document document;
    if (document_parse(&document, (const char *)data, size, true, &exchange.error) &&
        kserve_body_decode(&exchange, document.root, &exchange.error))
        require_consistent(&exchange, &inference.gemm);
    else
        fuzz_require_explained(&exchange.error);
    document_release(&document);
    gemm_release(&exchange);
    return 0;
}

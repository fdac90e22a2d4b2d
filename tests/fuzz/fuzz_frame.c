/* The input is a frame's line. With plenty of memory and with almost none, the daemon must agree on where the
 * next frame starts, and give back all that it took. */
#include "daemon/front/socket/line.h"
#include "proto/frame_outline.h"
#include "tests/fuzz/fuzz.h"

enum { PLENTY_BYTES = 1 << 26, SCARCE_BYTES = 1 << 20 };

static void require_usable(const struct line *line) {
    const struct frame *frame = &line->frame;
    REQUIRE(frame->op > OP_NONE && frame->op < OP_COUNT);
    REQUIRE(memchr(frame->matrix, '\0', sizeof frame->matrix) &&
            memchr(frame->label, '\0', sizeof frame->label));
    REQUIRE(frame->dtype <= DTYPE_F32 && frame->out_dtype <= DTYPE_F32 && frame->reduce < REDUCE_COUNT);
    if (frame_has(frame, FIELD_A))
        REQUIRE(line->value_bytes == frame->shape[0] * frame->shape[1] * sizeof(float));
    if (frame->op != OP_GEMM && frame->op != OP_PUT)
        return;
    struct error error = {0};
    if (!frame_check_source(frame, &error))
        fuzz_require_explained(&error);
    else if (!frame_has(frame, FIELD_A) && !frame_has(frame, FIELD_IN))
        REQUIRE(frame->bytes == frame_tensor_bytes(frame));
}

static void parse(struct line *line, const char *text, size_t size, uint64_t limit_bytes,
                  uint64_t used_bytes) {
    struct budget budget;
    budget_init(&budget, limit_bytes, limit_bytes);
    budget.used_bytes = used_bytes;
    line_parse(line, text, size, &budget);
    if (line->verdict == LINE_VALID)
        require_usable(line);
    else
        fuzz_require_explained(&line->error);
    line_release(line, &budget);
    REQUIRE(budget.used_bytes == used_bytes);
}

static void require_outline_ignores_cuts(const char *text, size_t size) {
    struct frame_outline whole = {0};
    struct frame_outline pieces = {0};
    frame_outline_feed(&whole, text, size);
    frame_outline_feed(&pieces, text, size / 3);
    frame_outline_feed(&pieces, text + size / 3, size - size / 3);
    REQUIRE(whole.bytes == pieces.bytes && memcmp(whole.text, pieces.text, whole.bytes) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data;
    struct line plenty = {0};
    struct line scarce = {0};
    parse(&plenty, text, size, PLENTY_BYTES, 0);
    parse(&scarce, text, size, SCARCE_BYTES, SCARCE_BYTES);
    if (plenty.verdict != LINE_FATAL && scarce.verdict != LINE_FATAL)
        REQUIRE(plenty.frame.bytes == scarce.frame.bytes && plenty.frame.id.kind == scarce.frame.id.kind);
    require_outline_ignores_cuts(text, size);
    return 0;
}

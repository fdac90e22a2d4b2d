/* Any line is decoded or refused with a message, its outline agrees with it on where the next frame starts,
 * the memo changes nothing, and what is echoed of it is valid JSON. */
#include "daemon/front/socket/header.h"
#include "tests/fuzz/fuzz.h"

static void release(struct exchange *exchange) {
    if (exchange->task != NULL && exchange->operation->release != NULL)
        exchange->operation->release(exchange);
    free(exchange->task);
}

static void check_echo(const struct exchange *parsed) {
    struct text text;
    text_init(&text);
    text_add(&text, "{\"id\":");
    text_add_string(&text, parsed->frame.id.text);
    text_string_field(&text, "message",
                      parsed->error.status == STATUS_OK ? parsed->frame.matrix : parsed->error.message);
    text_add(&text, "}");
    json_t *reply = json_loadb(text.data, text.bytes, 0, NULL);
    REQUIRE(reply != NULL &&
            strcmp(json_string_value(json_object_get(reply, "id")), parsed->frame.id.text) == 0);
    json_decref(reply);
    text_free(&text);
}

static void check_outline(const struct exchange *parsed, const char *text, size_t bytes) {
    struct frame_outline outline = {0};
    frame_outline_feed(&outline, text, bytes / 2);
    frame_outline_feed(&outline, text + bytes / 2, bytes - bytes / 2);
    struct frame frame;
    if (outline.bytes < sizeof outline.text)
        REQUIRE(header_parse_outline(&frame, &outline) && frame.bytes == parsed->frame.bytes);
}

static void check_memo(const struct exchange *parsed, const char *text, size_t bytes) {
    struct header_memo memo = {0};
    for (int i = 0; i < 2 && bytes < sizeof memo.text; i++) {
        struct exchange again = {0};
        bool found = header_parse(&again, text, bytes, &memo);
        REQUIRE(found == (parsed->error.status != STATUS_BAD_FRAME));
        REQUIRE(again.error.status == parsed->error.status && again.frame.given == parsed->frame.given &&
                again.frame.id.number == parsed->frame.id.number &&
                again.decoded_bytes == parsed->decoded_bytes);
        release(&again);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct exchange parsed = {0};
    if (header_parse(&parsed, (const char *)data, size, NULL))
        check_outline(&parsed, (const char *)data, size);
    check_echo(&parsed);
    check_memo(&parsed, (const char *)data, size);

    const struct frame *frame = &parsed.frame;
    if (parsed.error.status != STATUS_OK)
        fuzz_require_explained(&parsed.error);
    else if (frame->op == OP_GEMM && frame_has(frame, FIELD_A))
        REQUIRE(parsed.decoded_bytes == frame->shape[0] * frame->shape[1] * sizeof(double));
    else if (frame->op == OP_GEMM && frame->bytes != 0)
        REQUIRE(frame->bytes / dtype_bytes(frame->dtype) / frame->shape[0] == frame->shape[1]);
    release(&parsed);
    return 0;
}

/* Any line is decoded or refused with a message, its outline agrees with it on where the next frame starts,
 * what is echoed of it is valid JSON, and the budget gets everything back. */
#include <stdlib.h>
#include <string.h>

#include "daemon/front/socket/line_memo.h"
#include "daemon/front/socket/text.h"
#include "proto/frame_outline.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

static void require(bool condition) {
    if (!condition)
        abort();
}

static void check_echo(const struct line *line) {
    struct text text;
    text_init(&text);
    text_add(&text, "{\"id\":");
    text_add_string(&text, line->frame.id.text);
    text_string_field(&text, "message",
                      line->verdict == LINE_VALID ? line->frame.matrix : line->error.message);
    text_add(&text, "}");
    json_t *reply = json_loadb(text.data, text.bytes, 0, NULL);
    require(reply != NULL &&
            strcmp(json_string_value(json_object_get(reply, "id")), line->frame.id.text) == 0);
    json_decref(reply);
    text_free(&text);
}

static void check_outline(const struct line *line, const char *text, size_t bytes, struct budget *budget) {
    struct frame_outline outline = {0};
    frame_outline_feed(&outline, text, bytes / 2);
    frame_outline_feed(&outline, text + bytes / 2, bytes - bytes / 2);
    struct line lost = {.error.status = STATUS_OVERLOADED};
    line_refuse(&lost, &outline, budget);
    if (line->verdict != LINE_FATAL && outline.bytes < sizeof outline.text)
        require(lost.verdict == LINE_REFUSED && lost.frame.bytes == line->frame.bytes);
}

static void check_memo(const struct line *line, const char *text, size_t bytes, struct budget *budget) {
    static const char usual[] = "{\"id\":1,\"op\":\"health\"}";
    struct line_memo memo = {0};
    struct line again;
    line_memo_parse(&memo, &again, usual, strlen(usual), budget);
    for (int i = 0; i < 2 && bytes < sizeof memo.text; i++) {
        line_memo_parse(&memo, &again, text, bytes, budget);
        require(again.verdict == line->verdict && again.frame.given == line->frame.given &&
                again.frame.id.number == line->frame.id.number && again.value_bytes == line->value_bytes);
        line_release(&again, budget);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    struct budget budget = {.memory_bytes = 1 << 20};
    struct line line;
    line_parse(&line, (const char *)data, bytes, &budget);
    require(line.verdict == LINE_VALID || line.error.message[0] != '\0');
    check_echo(&line);
    check_memo(&line, (const char *)data, bytes, &budget);
    check_outline(&line, (const char *)data, bytes, &budget);

    const struct frame *frame = &line.frame;
    if (line.verdict == LINE_VALID && frame_has(frame, FIELD_A))
        require(line.value_bytes == frame->shape[0] * frame->shape[1] * sizeof(float));
    else if (line.verdict == LINE_VALID && frame_check_source(frame, &line.error) && frame->bytes != 0)
        require(frame->bytes / dtype_bytes(frame->dtype) / frame->shape[0] == frame->shape[1]);
    line_release(&line, &budget);
    require(atomic_load(&budget.used_bytes) == 0);
    return 0;
}

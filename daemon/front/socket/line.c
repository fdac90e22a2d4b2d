#include "daemon/front/socket/line.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/front/json/document.h"
#include "daemon/front/json/json_number.h"
#include "proto/frame_outline.h"

static bool measure_rows(const json_t *rows, struct frame *frame, struct error *error) {
    size_t count = json_array_size(rows);
    size_t columns = count == 0 ? frame->shape[1] : json_array_size(json_array_get(rows, 0));
    for (size_t i = 0; i < count; i++) {
        const json_t *row = json_array_get(rows, i);
        if (!json_is_array(row))
            return error_set(error, STATUS_BAD_REQUEST,
                             "a[%zu] must be a list of numbers, got %s; even one row is written [[1,2]]", i,
                             frame_describe(row));
        if (json_array_size(row) != columns)
            return error_set(error, STATUS_SHAPE_MISMATCH, "a[%zu] must have %zu columns like a[0], got %zu",
                             i, columns, json_array_size(row));
    }
    if (frame_has(frame, FIELD_SHAPE) && (frame->shape[0] != count || frame->shape[1] != columns))
        return error_set(error, STATUS_SHAPE_MISMATCH,
                         "\"shape\" is [%" PRIu64 ",%" PRIu64
                         "] but \"a\" is [%zu,%zu]; \"shape\" may be left out",
                         frame->shape[0], frame->shape[1], count, columns);
    frame->shape[0] = count;
    frame->shape[1] = columns;
    return true;
}

static bool read_rows(struct line *line, const json_t *rows, struct budget *budget) {
    if (!measure_rows(rows, &line->frame, &line->error))
        return false;
    size_t count = line->frame.shape[0], columns = line->frame.shape[1];
    size_t bytes = count * columns * sizeof(float);
    if (bytes == 0)
        return true;
    if (!budget_take(budget, BUDGET_BUFFERS, bytes, &line->error))
        return false;
    line->value_bytes = bytes;
    line->values = malloc(bytes);
    if (line->values == NULL)
        return budget_host_exhausted(&line->error);

    for (size_t i = 0; i < count; i++) {
        const json_t *row = json_array_get(rows, i);
        for (size_t j = 0; j < columns; j++) {
            if (!json_number_read(json_array_get(row, j), &line->values[i * columns + j], &line->error))
                return error_prefix(&line->error, "a[%zu][%zu]: ", i, j);
        }
    }
    return true;
}

static enum line_verdict decode(struct line *line, const struct document *document, struct budget *budget) {
    if (!frame_decode(document->root, document->integers_are_reals, &line->frame, &line->error))
        return line->error.status == STATUS_BAD_FRAME ? LINE_FATAL : LINE_REFUSED;
    if (frame_has(&line->frame, FIELD_A) && !read_rows(line, json_object_get(document->root, "a"), budget))
        return LINE_REFUSED;
    return LINE_VALID;
}

static void clear(struct line *line) {
    line->verdict = LINE_FATAL;
    line->frame = (struct frame){0};
    line->values = NULL;
    line->value_bytes = 0;
}

void line_refuse(struct line *line, const struct frame_outline *outline, struct budget *budget) {
    clear(line);
    struct document document;
    struct error other; /* the line is refused for want of memory, whatever else is wrong with it */
    if (document_parse(&document, outline->text, outline->bytes, budget, &other) &&
        (frame_decode(document.root, document.integers_are_reals, &line->frame, &other) ||
         other.status != STATUS_BAD_FRAME) &&
        line->error.status == STATUS_OVERLOADED)
        line->verdict = LINE_REFUSED;
    document_release(&document);
}

void line_parse(struct line *line, const char *text, size_t bytes, struct budget *budget) {
    clear(line);
    struct document document;
    bool parsed = document_parse(&document, text, bytes, budget, &line->error);
    if (parsed)
        line->verdict = decode(line, &document, budget);
    document_release(&document);

    if (!parsed && line->error.status != STATUS_BAD_FRAME) {
        struct frame_outline outline = {0};
        frame_outline_feed(&outline, text, bytes);
        line_refuse(line, &outline, budget);
    }
}

void line_release(struct line *line, struct budget *budget) {
    if (line->value_bytes == 0)
        return;
    free(line->values);
    budget_give(budget, BUDGET_BUFFERS, line->value_bytes);
    line->values = NULL;
    line->value_bytes = 0;
}

#include "daemon/epilogue/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static bool reserve(struct text *text, size_t bytes) {
    size_t needed_bytes = text->bytes + bytes + 1;
    if (text->failed || (text->string && needed_bytes <= text->capacity_bytes))
        return !text->failed;
    char *grown = realloc(text->string, 2 * needed_bytes);
    if (!grown) {
        text->failed = true;
        return false;
    }
    text->string = grown;
    text->capacity_bytes = 2 * needed_bytes;
    return true;
}

void text_append(struct text *text, struct span span) {
    if (!reserve(text, span.bytes))
        return;
    if (span.bytes > 0)
        memcpy(text->string + text->bytes, span.start, span.bytes);
    text->bytes += span.bytes;
    text->string[text->bytes] = '\0';
}

void text_print(struct text *text, const char *format, ...) {
    char *piece = NULL;
    va_list arguments;
    va_start(arguments, format);
    int bytes = vasprintf(&piece, format, arguments);
    va_end(arguments);
    if (bytes < 0) {
        text->failed = true;
        return;
    }
    text_append(text, (struct span){piece, (size_t)bytes});
    free(piece);
}

bool text_finish(struct text *text, char **string, struct error *error) {
    text_append(text, span_of(""));
    bool failed = text->failed;
    if (failed)
        free(text->string);
    else
        *string = text->string;
    *text = (struct text){0};
    if (failed)
        epilogue_out_of_memory(error);
    return !failed;
}

bool epilogue_out_of_memory(struct error *error) {
    return error_set(error, STATUS_OVERLOADED, "out of memory for the epilogue");
}

#include "daemon/epilogue/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static bool reserve(struct builder *builder, size_t bytes) {
    size_t needed_bytes = builder->bytes + bytes + 1;
    if (builder->failed || (builder->string && needed_bytes <= builder->capacity_bytes))
        return !builder->failed;
    char *grown = realloc(builder->string, 2 * needed_bytes);
    if (!grown) {
        builder->failed = true;
        return false;
    }
    builder->string = grown;
    builder->capacity_bytes = 2 * needed_bytes;
    return true;
}

void builder_append(struct builder *builder, struct span span) {
    if (!reserve(builder, span.bytes))
        return;
    if (span.bytes > 0)
        memcpy(builder->string + builder->bytes, span.start, span.bytes);
    builder->bytes += span.bytes;
    builder->string[builder->bytes] = '\0';
}

void builder_print(struct builder *builder, const char *format, ...) {
    char *piece = NULL;
    va_list arguments;
    va_start(arguments, format);
    int bytes = vasprintf(&piece, format, arguments);
    va_end(arguments);
    if (bytes < 0) {
        builder->failed = true;
        return;
    }
    builder_append(builder, (struct span){piece, (size_t)bytes});
    free(piece);
}

bool builder_finish(struct builder *builder, char **string, struct error *error) {
    builder_append(builder, span_of(""));
    bool failed = builder->failed;
    if (failed)
        free(builder->string);
    else
        *string = builder->string;
    *builder = (struct builder){0};
    if (failed)
        epilogue_out_of_memory(error);
    return !failed;
}

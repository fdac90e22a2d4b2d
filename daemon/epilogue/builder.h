/* A string that grows, and a view into one. Running out of memory is remembered, and shows at the end. */
#ifndef DAEMON_EPILOGUE_BUILDER_H
#define DAEMON_EPILOGUE_BUILDER_H

#include <string.h>

#include "proto/status.h"

struct span {
    const char *start;
    size_t bytes;
};

/* For printf's "%.*s". */
#define SPAN_ARGUMENTS(span) (int)(span).bytes, (span).start

static inline struct span span_of(const char *string) {
    return (struct span){string, strlen(string)};
}

static inline bool span_equal(struct span a, struct span b) {
    return a.bytes == b.bytes && (a.bytes == 0 || memcmp(a.start, b.start, a.bytes) == 0);
}

static inline bool span_is(struct span span, const char *string) {
    return span_equal(span, span_of(string));
}

static inline bool span_begins(struct span span, const char *prefix) {
    return span.bytes >= strlen(prefix) && memcmp(span.start, prefix, strlen(prefix)) == 0;
}

/* Starts zeroed. The owner frees `string`. */
struct builder {
    char *string;
    size_t bytes, capacity_bytes;
    bool failed;
};

void builder_append(struct builder *builder, struct span span);
PRINTF_LIKE(2) void builder_print(struct builder *builder, const char *format, ...);

/* Hands over the string, never NULL, or frees it and says that memory ran out. */
MUST_CHECK bool builder_finish(struct builder *builder, char **string, struct error *error);

/* Sets that error, and returns false. */
static inline bool epilogue_out_of_memory(struct error *error) {
    error_set(error, STATUS_OVERLOADED, "out of memory for the epilogue");
    return false;
}

#endif

/* What the fuzz targets share. Beyond not crashing, each requires what its parser's callers rely on. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/status.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) fuzz_require(condition, #condition, __FILE__, __LINE__)

static inline void fuzz_require(bool holds, const char *condition, const char *file, int line) {
    if (holds)
        return;
    (void)fprintf(stderr, "%s:%d: does not hold: %s\n", file, line, condition);
    abort();
}

/* For an error that was zeroed before the call: a refusal has a code and a reason. */
static inline void fuzz_require_explained(const struct error *error) {
    REQUIRE(error->status != STATUS_OK && error->status < STATUS_COUNT);
    REQUIRE(error->message[0] != '\0' && memchr(error->message, '\0', sizeof error->message) != NULL);
}

/* The input as a string, which the caller frees. */
static inline char *fuzz_text(const uint8_t *data, size_t size) {
    char *text = strndup((const char *)data, size);
    REQUIRE(text != NULL);
    return text;
}

#endif

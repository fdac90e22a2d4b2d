/* What the unit tests of the core and the CPU backend share. */
#ifndef TESTS_UNIT_CORE_SUPPORT_H
#define TESTS_UNIT_CORE_SUPPORT_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/core/request.h"

/* A released matrix loses its columns, which shows a release and spoils any later use. */
static inline void test_matrix_release(struct matrix *matrix) {
    matrix->n = 0;
}

static inline struct matrix test_matrix(const char *name, uint32_t n, uint32_t k, enum dtype dtype) {
    struct matrix matrix = {.n = n, .k = k, .dtype = dtype, .release = test_matrix_release};
    snprintf(matrix.name, sizeof matrix.name, "%s", name);
    return matrix;
}

static inline void assert_error(const struct error *error, enum status status, const char *part) {
    if (error->status != status || strstr(error->message, part) == NULL)
        fail_msg("wanted %s with \"%s\", got %s: %s", status_name(status), part, status_name(error->status),
                 error->message);
}

static inline uint32_t random_below(uint64_t *seed, uint32_t bound) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*seed >> 33) % bound;
}

#endif

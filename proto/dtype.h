/* The element types of the protocol, and conversions between them. Any thread. */
#ifndef PROTO_DTYPE_H
#define PROTO_DTYPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/attributes.h"

/* The numbers travel in ring entries. DTYPE_NONE stands for "not given". */
enum dtype { DTYPE_NONE, DTYPE_F16, DTYPE_BF16, DTYPE_F32 };

const char *dtype_name(enum dtype dtype);
MUST_CHECK bool dtype_parse(const char *name, enum dtype *dtype);

static inline size_t dtype_bytes(enum dtype dtype) {
    return dtype == DTYPE_F32 ? 4 : 2;
}

/* Whether a matrix of dtype `matrix` takes and gives rows of `dtype`: the two 16-bit types do not mix. */
static inline bool dtype_goes_with(enum dtype dtype, enum dtype matrix) {
    return dtype == matrix || dtype == DTYPE_F32 ||
           (matrix == DTYPE_F32 && (dtype == DTYPE_F16 || dtype == DTYPE_BF16));
}

/* Converts `count` values to f32, exactly. `from` need not be aligned. */
void dtype_widen(enum dtype dtype, const void *from, float *to, size_t count);

/* Rounds `count` values to nearest even; a NaN becomes the canonical one (0x7fff, or 0x7fffffff in f32).
 * `to` need not be aligned. */
void dtype_narrow(enum dtype dtype, const float *from, void *to, size_t count);

/* The index of the first value that is NaN or infinite, or `count`. `values` is aligned for its type. */
size_t dtype_find_not_finite(enum dtype dtype, const void *values, size_t count);

#endif

/* What a request asks of each of its rows, how it names a version, and the fixed limits of the protocol. Any
 * thread. */
#ifndef PROTO_PRODUCT_H
#define PROTO_PRODUCT_H

#include "proto/dtype.h"

enum {
    MATRIX_NAME_MAX = 63,   /* bytes */
    MATRIX_LABEL_MAX = 127, /* bytes */
    MATRIX_N_MAX = 1 << 30,
    MATRIX_K_MAX = 1 << 18,
    MATRIX_VECTORS_MAX = 16,
    TOP_K_MAX = 65536,
};

/* The numbers travel in ring entries. */
enum reduce {
    REDUCE_NONE,
    REDUCE_SUM,
    REDUCE_MIN,
    REDUCE_MAX,
    REDUCE_NANMIN,
    REDUCE_NANMAX,
    REDUCE_LOGSUMEXP,
    REDUCE_COUNT
};

const char *reduce_name(enum reduce reduce);
MUST_CHECK bool reduce_parse(const char *name, enum reduce *reduce);

/* A matrix version as text is 16 lower-case hex digits. */
enum { VERSION_DIGITS = 16 };

/* Returns `text`. */
const char *version_format(uint64_t version, char text[VERSION_DIGITS + 1]);
MUST_CHECK bool version_parse(const char *text, uint64_t *version);

struct product_options {
    enum dtype a_dtype;   /* one that goes with the matrix's, as is out_dtype */
    enum dtype out_dtype; /* always f32 with top_k or reduce */
    enum reduce reduce;
    uint32_t top_k; /* 0 for none */
};

static inline bool product_is_dense(const struct product_options *options) {
    return options->top_k == 0 && options->reduce == REDUCE_NONE;
}

/* Values in one row of the result. A top_k row has as many int32 indices besides. */
static inline uint32_t product_columns(const struct product_options *options, uint32_t n) {
    if (options->top_k != 0)
        return options->top_k;
    return options->reduce != REDUCE_NONE ? 1 : n;
}

#endif

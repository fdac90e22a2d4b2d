/* The product that a matrix must get right before it serves: a few rows through the engine, compared with
 * float64 at sampled columns. Load threads. A check owns nothing. */
#ifndef DAEMON_LOADER_CHECK_H
#define DAEMON_LOADER_CHECK_H

#include "daemon/loader/definition.h"

enum { CHECK_ROWS = 3, CHECK_COLUMNS = 64 };

struct check_sum {
    double value, magnitude; /* of the terms, and of their absolute values */
};

struct check {
    const struct matrix *matrix;
    const struct definition *definition;
    const float *vectors;
    uint32_t rows, columns;
    uint32_t terms; /* the values of a row of A that are not zero */
    uint32_t seen;  /* columns whose sums are known */
    struct check_sum sums[CHECK_COLUMNS][CHECK_ROWS];
};

void check_begin(struct check *check, const struct matrix *matrix, const struct definition *definition,
                 const float *vectors);

/* Must see all the weights, in order, as the device gets them. */
void check_observe(struct check *check, uint32_t first_row, uint32_t rows, const void *weights);

/* A wrong result is STATUS_RELOAD_FAILED. */
MUST_CHECK bool check_run(const struct check *check, struct engine *engine, struct matrix *matrix,
                          struct error *error);

#endif

/* Reads an .npy file of any element, byte order and memory order as rows that the daemon takes, and writes
 * results as .npy files. */
#ifndef CLIENTS_CLI_ARRAY_H
#define CLIENTS_CLI_ARRAY_H

#include "clients/cli/cli.h"
#include "proto/stored_tensor.h"

/* What becomes of an f64 row that is far from 1. The first two round it plainly, or refuse it if that ruins
 * it. */
enum scaling {
    SCALING_NONE,
    SCALING_IMPOSSIBLE, /* the result is not proportional to the row */
    SCALING_UNDONE,     /* it is scaled by a power of two, and the caller scales its result back */
    SCALING_HARMLESS,   /* it is scaled, and the matrix normalises it anyway */
};

/* Zero it before use, and close it whether or not it opened. */
struct array {
    const char *path;
    struct stored_tensor tensor;
    const char *file;
    size_t file_bytes;
    enum scaling scaling; /* the caller's to set, before array_values */
    float *converted;
    int *exponents; /* if converted: for each row, the power of two by which to multiply its result */
};

/* `path` may be "-" or a pipe. `is_bf16` says what two-byte values of no named type are. */
MUST_CHECK bool array_open(struct cli *cli, struct array *array, const char *path, bool is_bf16);
void array_close(struct array *array);
/* The two halves of array_open. The first takes a file of any kind. */
MUST_CHECK bool array_map(struct cli *cli, struct array *array, const char *path);
MUST_CHECK bool array_describe(struct cli *cli, const struct array *array, bool is_bf16,
                               struct stored_tensor *tensor);

/* Swaps the two axes of a 2-D array. */
void array_transpose(struct array *array);

/* Gives the values in C order: as they are in the file if such a matrix takes that type, and otherwise as
 * f32. They last until the array is closed. */
MUST_CHECK bool array_values(struct cli *cli, struct array *array, enum dtype matrix_dtype,
                             const void **values, enum dtype *dtype);

/* Writes values in C order. An ordinary file is replaced whole or not at all. */
MUST_CHECK bool array_save(struct cli *cli, const char *path, struct stored_tensor tensor,
                           const void *values);

#endif

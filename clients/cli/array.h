/* Reads an .npy file of any element, byte order and memory order as rows that the daemon takes, and writes
 * results as .npy files. */
#ifndef CLIENTS_CLI_ARRAY_H
#define CLIENTS_CLI_ARRAY_H

#include "clients/cli/cli.h"
#include "proto/stored_tensor.h"

/* Zero it before use, and close it whether or not it opened. */
struct array {
    const char *path;
    struct stored_tensor tensor;
    const char *file;
    size_t file_bytes;
    float *converted;
};

/* `path` may be "-" or a pipe. `is_bf16` says what two-byte values of no named type are. */
MUST_CHECK bool array_open(struct cli *cli, struct array *array, const char *path, bool is_bf16);
void array_close(struct array *array);

/* Swaps the two axes of a 2-D array. */
void array_transpose(struct array *array);

/* Gives the values in C order: as they are in the file if their type is `wanted`, and otherwise as f32.
 * They last until the array is closed. */
MUST_CHECK bool array_values(struct cli *cli, struct array *array, enum dtype wanted, const void **values,
                             enum dtype *dtype);

/* Writes values in C order. An ordinary file is replaced whole or not at all. */
MUST_CHECK bool array_save(struct cli *cli, const char *path, struct stored_tensor tensor,
                           const void *values);

#endif

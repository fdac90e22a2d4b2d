/* NumPy's .npy format, versions 1 to 3: the header that comes before the values. Any thread; does no I/O. */
#ifndef PROTO_NPY_H
#define PROTO_NPY_H

#include "proto/status.h"
#include "proto/stored_tensor.h"

enum { NPY_HEADER_BYTES_MAX = 1 << 17, NPY_WRITTEN_HEADER_BYTES = 320 };

bool npy_has_magic(const void *bytes, size_t size);

/* `bytes` is the start of a file of `file_bytes`: all of it, or at least NPY_HEADER_BYTES_MAX. On success the
 * values are known to lie within the file. A file of another kind gets a message that says what it is. */
MUST_CHECK bool npy_parse(const void *bytes, size_t size, uint64_t file_bytes, struct stored_tensor *tensor,
                          struct error *error);

/* Writes the header for little-endian values of this element and shape in C order; returns its length.
 * bf16 is written as numpy writes it, as "<V2". */
size_t npy_format_header(const struct stored_tensor *tensor, char header[NPY_WRITTEN_HEADER_BYTES]);

#endif

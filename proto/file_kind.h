/* Recognises the files that people mistake for .npy or safetensors. Any thread; does no I/O. */
#ifndef PROTO_FILE_KIND_H
#define PROTO_FILE_KIND_H

#include <stdbool.h>
#include <stddef.h>

/* What a file that starts with these bytes is, and what to do about it: "an HTML page; ...". */
const char *file_kind_explain(const void *bytes, size_t size);

/* Whether it starts as a JSON object does, in UTF-8 or UTF-16. */
bool file_kind_is_json(const void *bytes, size_t size);

#endif

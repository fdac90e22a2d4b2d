/* One tensor in a .npy file, a safetensors file or a sharded model. A file is known by its content, not by
 * its name. Load threads; it can be read until its input files are closed. Messages start with the path. */
#ifndef DAEMON_LOADER_TENSOR_FILE_H
#define DAEMON_LOADER_TENSOR_FILE_H

#include "daemon/loader/input_files.h"
#include "proto/stored_tensor.h"

struct tensor_query {
    const char *path;
    const char *name; /* NULL for the only tensor of `rank` dimensions */
    uint32_t rank;
    bool void_is_bf16; /* the config vouches for what a .npy file's "V2" holds */
};

struct tensor_file {
    int fd;
    char path[PATH_MAX]; /* the shard's, in a sharded model */
    struct stored_tensor tensor;
};

/* The tensor may have any rank. */
MUST_CHECK bool tensor_file_open(const struct tensor_query *query, struct input_files *files,
                                 struct progress *progress, struct tensor_file *file, struct error *error);

/* Reads `count` elements from the `first` on, in the file's order. */
MUST_CHECK bool tensor_file_read(const struct tensor_file *file, uint64_t first, size_t count, void *to,
                                 struct error *error);

/* XXH3 of some bytes of an open file. Messages leave out the path. */
MUST_CHECK bool tensor_file_hash(int fd, uint64_t offset, uint64_t bytes, struct progress *progress,
                                 uint64_t *hash, struct error *error);

#endif

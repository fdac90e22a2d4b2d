/* A put on disk: puts/NAME.put in the state folder. It is a safetensors file with the tensors "weights", as
 * [N,K] in the type that was sent, and "vector.NAME". Its metadata holds the label, the hash of the
 * configured weights that it replaces, and a checksum. It is written as NAME.new and renamed, so a crash
 * leaves the old put or the new one. Only a load that has the matrix to itself may write or remove one. */
#ifndef DAEMON_LOADER_SAVED_PUT_H
#define DAEMON_LOADER_SAVED_PUT_H

#include <xxhash.h>

#include "daemon/loader/job_thread.h"
#include "daemon/loader/source.h"

struct saved_put {
    char path[PATH_MAX];
    char label[MATRIX_LABEL_MAX + 1];
    uint64_t replaced_hash;
    const char *vector_tensors[MATRIX_VECTORS_MAX]; /* for each of the entry's vectors; NULL if it has none */
    json_t *tensors;                                /* owns those names */
    struct input_files files;
};

/* Starts zeroed. Gives the path. False if no put is saved. */
bool saved_put_find(struct state_dir *state, const char *matrix, struct saved_put *saved);
/* Checks the whole file that was found, and fills in the rest. */
MUST_CHECK bool saved_put_open(struct saved_put *saved, const struct matrix_entry *entry,
                               struct progress *progress, struct error *error);
void saved_put_close(struct saved_put *saved);

/* Succeeds if none is saved. */
MUST_CHECK bool saved_put_remove(struct state_dir *state, const char *matrix, struct error *error);
/* Removes what a crash in the middle of a put left behind. */
void saved_put_remove_partial(struct state_dir *state, const char *matrix);

struct put_writer {
    char folder[PATH_MAX], partial_path[PATH_MAX];
    const char *matrix;
    int fd, replaced_fd;
    uint64_t bytes, flushed_bytes;
    XXH3_state_t *checksum;
    bool renamed; /* from then on a restart serves this put, even if the commit failed */
};

/* Writes all that precedes the weights. Call put_writer_close whether or not this succeeds. `vectors` is as
 * vectors.h gives it. */
MUST_CHECK bool put_writer_open(struct put_writer *writer, struct state_dir *state,
                                const struct matrix_entry *entry, const struct source *source,
                                const float *vectors, const char *label, uint64_t replaced_hash,
                                struct error *error);
MUST_CHECK bool put_writer_append(struct put_writer *writer, const void *bytes, size_t size,
                                  struct error *error);
MUST_CHECK bool put_writer_commit(struct put_writer *writer, struct error *error);
/* Freeing the replaced file's blocks can take long, so that is left to `cleanup`. */
void put_writer_close(struct put_writer *writer, struct job_thread *cleanup);

#endif

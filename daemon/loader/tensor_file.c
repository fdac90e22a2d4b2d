#include "daemon/loader/tensor_file.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/support/file.h"
#include "daemon/support/json_text.h"
#include "proto/arithmetic.h"
#include "proto/file_kind.h"
#include "proto/npy.h"
#include "proto/safetensors.h"

enum { INDEX_BYTES_MAX = 64 << 20, HASH_STEP_BYTES = 256 << 10 };

/* The start of an open file. */
struct head {
    char *bytes;
    size_t size;
    uint64_t file_bytes;
};

/* Not mmap: a file cut short meanwhile would raise SIGBUS. */
static bool read_exactly(int fd, uint64_t offset, size_t bytes, char *to, struct error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(fd, to + done, bytes - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR)
            return error_set(error, STATUS_BAD_REQUEST, "cannot read it: %m");
        if (got == 0)
            return error_set(error, STATUS_BAD_REQUEST, "it became shorter while it was read");
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

/* Makes the head hold at least `wanted_bytes`, or the whole file. */
static bool extend_head(int fd, struct head *head, uint64_t wanted_bytes, struct error *error) {
    size_t size = least(wanted_bytes, head->file_bytes);
    if (size <= head->size)
        return true;
    char *grown = realloc(head->bytes, size);
    if (!grown)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    size_t held = head->size;
    head->bytes = grown;
    head->size = size;
    return read_exactly(fd, held, size - held, grown + held, error);
}

static bool open_head(struct input_files *files, struct progress *progress, struct tensor_file *file,
                      struct head *head, struct error *error) {
    head->size = 0;
    return input_files_open(files, progress, file->path, &file->fd, &head->file_bytes, error) &&
           extend_head(file->fd, head, NPY_HEADER_BYTES_MAX, error);
}

static bool find_in_npy(const struct tensor_query *query, const struct head *head,
                        struct stored_tensor *tensor, struct error *error) {
    if (!npy_parse(head->bytes, head->size, head->file_bytes, tensor, error))
        return false;
    if (query->name)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it is .npy, which holds one array with no name, so it has no tensor \"%.200s\"; "
                         "give the file alone",
                         query->name);
    if (tensor->element != ELEMENT_VOID16)
        return true;
    tensor->element = ELEMENT_BF16;
    return query->void_is_bf16 ||
           error_set(
               error, STATUS_BAD_REQUEST,
               "its dtype is V2, two bytes of no stated type, which is how numpy saves bf16; if that is "
               "what it holds, set the matrix's \"dtype\" to \"bf16\"");
}

static bool find_in_safetensors(const struct tensor_query *query, struct head *head, struct tensor_file *file,
                                struct error *error) {
    size_t header_bytes = 0;
    struct safetensors header = {0};
    bool ok = safetensors_header_bytes(head->bytes, head->size, head->file_bytes, &header_bytes, error) &&
              extend_head(file->fd, head, header_bytes, error) &&
              safetensors_parse(head->bytes, head->size, head->file_bytes, &header, error) &&
              safetensors_find(&header, query->name, query->rank, &file->tensor, error);
    safetensors_free(&header);
    return ok;
}

static bool is_index(const struct head *head) {
    return !safetensors_has_magic(head->bytes, head->size) && file_kind_is_json(head->bytes, head->size);
}

/* Leaves the shard's path in place of the index's. */
static bool follow_index(const struct tensor_query *query, struct head *head, struct tensor_file *file,
                         struct error *error) {
    if (head->file_bytes > INDEX_BYTES_MAX)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it is JSON, and over the limit of %d bytes for a model's index; name a "
                         ".safetensors or .npy file",
                         INDEX_BYTES_MAX);
    char folder[PATH_MAX];
    file_folder(query->path, folder);
    json_t *index = NULL;
    const char *shard = NULL;
    bool ok = extend_head(file->fd, head, head->file_bytes, error) &&
              safetensors_check_json(head->bytes, head->size, error) &&
              (json_text_parse(head->bytes, head->size, &index, error) ||
               error_prefix(error, "it is not weights, and is damaged as a model's JSON index: ")) &&
              safetensors_find_shard(index, query->name, &shard, error) &&
              file_resolve(folder, shard, file->path, error);
    json_decref(index);
    return ok;
}

static bool find(const struct tensor_query *query, struct head *head, struct tensor_file *file,
                 struct error *error) {
    if (npy_has_magic(head->bytes, head->size))
        return find_in_npy(query, head, &file->tensor, error);
    if (safetensors_has_magic(head->bytes, head->size))
        return find_in_safetensors(query, head, file, error);
    return error_set(error, STATUS_BAD_REQUEST, "it is not .npy or safetensors: it is %s",
                     file_kind_explain(head->bytes, head->size));
}

bool tensor_file_open(const struct tensor_query *query, struct input_files *files, struct progress *progress,
                      struct tensor_file *file, struct error *error) {
    struct head head = {0};
    (void)snprintf(file->path, sizeof file->path, "%s", query->path);
    bool ok = open_head(files, progress, file, &head, error);
    if (ok && is_index(&head))
        ok = follow_index(query, &head, file, error) && open_head(files, progress, file, &head, error);
    ok = ok && find(query, &head, file, error);
    free(head.bytes);
    return ok || error_prefix(error, "%s: ", file->path);
}

bool tensor_file_read(const struct tensor_file *file, uint64_t first, size_t count, void *to,
                      struct error *error) {
    size_t bytes = element_bytes(file->tensor.element);
    return read_exactly(file->fd, file->tensor.data_offset + first * bytes, count * bytes, to, error) ||
           error_prefix(error, "%s: ", file->path);
}

bool tensor_file_hash(int fd, uint64_t offset, uint64_t bytes, struct progress *progress, uint64_t *hash,
                      struct error *error) {
    char *buffer = malloc(HASH_STEP_BYTES);
    XXH3_state_t *state = XXH3_createState();
    bool ok = (buffer && XXH3_64bits_reset(state) == XXH_OK) ||
              error_set(error, STATUS_OVERLOADED, "out of memory");
    for (uint64_t done = 0; ok && done < bytes; done += HASH_STEP_BYTES) {
        size_t size = least(HASH_STEP_BYTES, bytes - done);
        progress_set_bytes(progress, done, bytes);
        ok = progress_step(progress, error) && read_exactly(fd, offset + done, size, buffer, error) &&
             XXH3_64bits_update(state, buffer, size) == XXH_OK;
    }
    if (ok)
        *hash = XXH3_64bits_digest(state);
    (void)XXH3_freeState(state);
    free(buffer);
    return ok;
}

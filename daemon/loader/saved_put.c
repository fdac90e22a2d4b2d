#include "daemon/loader/saved_put.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/safetensors.h"

/* The checksum has a fixed place, and covers all that follows it. */
#define HEADER_START "{\"__metadata__\":{\"checksum\":\""
#define VECTOR_PREFIX "vector."
enum {
    HASH_DIGITS = 16,
    CHECKSUM_OFFSET = SAFETENSORS_LENGTH_BYTES + sizeof HEADER_START - 1,
    CHECKED_OFFSET = CHECKSUM_OFFSET + HASH_DIGITS,
    HEADER_BYTES_MAX = 16384,
    FLUSH_BYTES = 2 << 20,
};

static const char FOLDER[] = "puts";

static void name_file(const char *folder, const char *matrix, const char *suffix, char path[PATH_MAX]) {
    (void)snprintf(path, PATH_MAX, "%.*s/%s.%s", PATH_MAX - 128, folder, matrix, suffix);
}

static bool fail(struct error *error, const char *verb, const char *path) {
    return error_set(error, STATUS_STORAGE_FAILED, "cannot %s %s: %m", verb, path);
}

bool saved_put_find(struct state_dir *state, const char *matrix, struct saved_put *saved) {
    char folder[PATH_MAX];
    if (!state_dir_find(state, FOLDER, folder))
        return false;
    name_file(folder, matrix, "put", saved->path);
    return access(saved->path, F_OK) == 0 || errno != ENOENT;
}

static const char *text_of(const json_t *metadata, const char *key) {
    const char *text = json_string_value(json_object_get(metadata, key));
    return text ? text : "";
}

static void find_vectors(struct saved_put *saved, const struct matrix_entry *entry) {
    const char *tensor = NULL;
    json_t *value = NULL;
    json_object_foreach(saved->tensors, tensor, value) {
        for (uint32_t i = 0; i < entry->vector_count; i++) {
            if (strncmp(tensor, VECTOR_PREFIX, strlen(VECTOR_PREFIX)) == 0 &&
                strcmp(tensor + strlen(VECTOR_PREFIX), entry->vectors[i].name) == 0)
                saved->vector_tensors[i] = tensor;
        }
    }
}

bool saved_put_open(struct saved_put *saved, const struct matrix_entry *entry, struct progress *progress,
                    struct error *error) {
    int fd = -1;
    uint64_t file_bytes = 0;
    if (!input_files_open(&saved->files, progress, saved->path, &fd, &file_bytes, error))
        return error_prefix(error, "%s: ", saved->path);
    char head[HEADER_BYTES_MAX];
    ssize_t head_bytes = pread(fd, head, sizeof head, 0);
    if (head_bytes < 0)
        return fail(error, "read", saved->path);

    struct safetensors header = {0};
    uint64_t checksum = 0;
    bool parsed = head_bytes > CHECKED_OFFSET &&
                  safetensors_parse(head, (size_t)head_bytes, file_bytes, &header, error);
    bool ok = !parsed ||
              tensor_file_hash(fd, CHECKED_OFFSET, file_bytes - CHECKED_OFFSET, progress, &checksum, error) ||
              error_prefix(error, "%s: ", saved->path);
    if (ok && (!parsed || checksum != strtoull(text_of(header.metadata, "checksum"), NULL, 16)))
        ok = error_set(error, STATUS_STORAGE_FAILED,
                       "its saved put is damaged; restore %s from a backup, or delete it to serve the "
                       "configured weights",
                       saved->path);
    (void)snprintf(saved->label, sizeof saved->label, "%s", text_of(header.metadata, "label"));
    saved->replaced_hash = strtoull(text_of(header.metadata, "replaces"), NULL, 16);
    saved->tensors = json_incref(header.tensors);
    find_vectors(saved, entry);
    safetensors_free(&header);
    return ok;
}

void saved_put_close(struct saved_put *saved) {
    (void)input_files_close(&saved->files);
    input_files_free(&saved->files);
    json_decref(saved->tensors);
}

bool saved_put_remove(struct state_dir *state, const char *matrix, struct error *error) {
    char folder[PATH_MAX];
    char path[PATH_MAX];
    if (state_dir_is_read_only(state) || !state_dir_find(state, FOLDER, folder))
        return true;
    name_file(folder, matrix, "put", path);
    if (unlink(path) != 0)
        return errno == ENOENT || fail(error, "remove", path);
    return state_dir_sync(folder, error);
}

void saved_put_remove_partial(struct state_dir *state, const char *matrix) {
    char folder[PATH_MAX];
    char path[PATH_MAX];
    if (state_dir_is_read_only(state) || !state_dir_find(state, FOLDER, folder))
        return;
    name_file(folder, matrix, "new", path);
    (void)unlink(path);
}

static bool write_at(const struct put_writer *writer, const char *bytes, size_t size, uint64_t offset,
                     struct error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(writer->fd, bytes + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return fail(error, "write", writer->partial_path);
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

bool put_writer_append(struct put_writer *writer, const void *bytes, size_t size, struct error *error) {
    if (!write_at(writer, bytes, size, writer->bytes, error))
        return false;
    (void)XXH3_64bits_update(writer->checksum, bytes, size);
    writer->bytes += size;
    /* This starts the disk on the new bytes while the next go to the device, and frees the cached pages that
     * it has finished, so that a large put evicts nothing else. Errors show in the commit. */
    if (writer->bytes - writer->flushed_bytes >= FLUSH_BYTES) {
        writer->flushed_bytes = writer->bytes / FLUSH_BYTES * FLUSH_BYTES;
        (void)posix_fadvise(writer->fd, 0, (off_t)writer->flushed_bytes, POSIX_FADV_DONTNEED);
    }
    return true;
}

/* Takes over `key` and `shape`. The tensor follows the last one, which ends at `*end`. */
static bool add_tensor(json_t *header, json_t *key, enum element element, json_t *shape, uint64_t bytes,
                       uint64_t *end) {
    json_int_t begin = (json_int_t)*end;
    *end += bytes;
    json_t *tensor = json_pack("{ss so s[II]}", "dtype", safetensors_type_name(element), "shape", shape,
                               "data_offsets", begin, (json_int_t)*end);
    bool ok = json_object_set_new(header, json_string_value(key), tensor) == 0;
    json_decref(key);
    return ok;
}

static json_t *make_header(const struct matrix_entry *entry, const struct source *source, const char *label,
                           uint64_t replaced_hash) {
    json_t *header =
        json_pack("{s{so so ss}}", "__metadata__", "checksum", json_sprintf("%0*d", HASH_DIGITS, 0),
                  "replaces", json_sprintf("%016" PRIx64, replaced_hash), "label", label);
    json_int_t n = source->n;
    uint64_t end = 0;
    bool ok = true;
    for (uint32_t i = 0; ok && i < entry->vector_count; i++)
        ok = add_tensor(header, json_sprintf(VECTOR_PREFIX "%s", entry->vectors[i].name), ELEMENT_F32,
                        json_pack("[I]", n), source->n * sizeof(float), &end);
    if (ok && add_tensor(header, json_string("weights"), source->format.element,
                         json_pack("[II]", n, (json_int_t)source->k), source->n * source->row_bytes, &end))
        return header;
    json_decref(header);
    return NULL;
}

/* Takes over `header`. Spaces pad it, so that the tensors are aligned. */
static bool write_header(struct put_writer *writer, json_t *header, struct error *error) {
    char head[HEADER_BYTES_MAX];
    size_t room = sizeof head - SAFETENSORS_LENGTH_BYTES;
    memset(head, ' ', sizeof head);
    uint64_t text_bytes =
        (json_dumpb(header, head + SAFETENSORS_LENGTH_BYTES, room, JSON_COMPACT) + 7) / 8 * 8;
    json_decref(header);
    if (text_bytes == 0 || text_bytes > room)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    memcpy(head, &text_bytes, sizeof text_bytes);
    writer->bytes = CHECKED_OFFSET;
    return write_at(writer, head, CHECKED_OFFSET, 0, error) &&
           put_writer_append(writer, head + CHECKED_OFFSET,
                             SAFETENSORS_LENGTH_BYTES + text_bytes - CHECKED_OFFSET, error);
}

static bool write_vector(struct put_writer *writer, const float *values, size_t stride, size_t n,
                         struct error *error) {
    float packed[4096];
    for (size_t first = 0, count = 0; first < n; first += count) {
        for (count = 0; count < COUNT_OF(packed) && first + count < n; count++)
            packed[count] = values[(first + count) * stride];
        if (!put_writer_append(writer, packed, count * sizeof(float), error))
            return false;
    }
    return true;
}

bool put_writer_open(struct put_writer *writer, struct state_dir *state, const struct matrix_entry *entry,
                     const struct source *source, const float *vectors, const char *label,
                     uint64_t replaced_hash, struct error *error) {
    *writer = (struct put_writer){
        .matrix = entry->name, .fd = -1, .replaced_fd = -1, .checksum = XXH3_createState()};
    if (!writer->checksum)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    (void)XXH3_64bits_reset(writer->checksum);
    if (!state_dir_make(state, FOLDER, writer->folder, error))
        return false;
    name_file(writer->folder, entry->name, "new", writer->partial_path);
    writer->fd = open(writer->partial_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (writer->fd < 0)
        return fail(error, "create", writer->partial_path);
    bool ok = write_header(writer, make_header(entry, source, label, replaced_hash), error);
    for (uint32_t i = 0; ok && i < entry->vector_count; i++)
        ok = write_vector(writer, vectors + i, entry->vector_count, source->n, error);
    return ok;
}

bool put_writer_commit(struct put_writer *writer, struct error *error) {
    char digits[HASH_DIGITS + 1];
    (void)snprintf(digits, sizeof digits, "%016" PRIx64, (uint64_t)XXH3_64bits_digest(writer->checksum));
    if (!write_at(writer, digits, HASH_DIGITS, CHECKSUM_OFFSET, error))
        return false;
    if (fdatasync(writer->fd) != 0)
        return fail(error, "write", writer->partial_path);
    char path[PATH_MAX];
    name_file(writer->folder, writer->matrix, "put", path);
    writer->replaced_fd = open(path, O_PATH | O_CLOEXEC);
    writer->renamed = rename(writer->partial_path, path) == 0;
    if (!writer->renamed)
        return fail(error, "rename", writer->partial_path);
    return state_dir_sync(writer->folder, error) ||
           error_prefix(error, "the put is served, but a power cut may undo it: ");
}

struct close_job {
    struct loader_job job;
    int fd;
};

static void run_close(struct loader_job *job) {
    struct close_job *closing = CONTAINER_OF(job, struct close_job, job);
    (void)close(closing->fd);
    free(closing);
}

static void close_later(int fd, struct job_thread *cleanup) {
    struct close_job *closing = malloc(sizeof *closing);
    if (!closing) {
        (void)close(fd);
        return;
    }
    *closing = (struct close_job){{.run = run_close}, fd};
    job_thread_add(cleanup, &closing->job);
}

void put_writer_close(struct put_writer *writer, struct job_thread *cleanup) {
    if (writer->replaced_fd >= 0)
        close_later(writer->replaced_fd, cleanup);
    (void)XXH3_freeState(writer->checksum);
    if (writer->fd < 0)
        return;
    (void)close(writer->fd);
    if (!writer->renamed)
        (void)unlink(writer->partial_path);
}

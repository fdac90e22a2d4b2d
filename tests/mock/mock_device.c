/* Stands in for the CUDA module: the CPU backend, with the faults of a real device. A fault is on while a
 * file of its name exists in the folder $MOCK_DEVICE_FAULTS, and NAME.met appears there once the daemon meets
 * it. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/backend/cpu/cpu.h"
#include "daemon/backend/table.h"

__attribute__((visibility("default"))) backend_open_fn matmuld_backend_open;

static const struct backend_ops *real;
static struct backend_ops faulty;
static const struct table_ops *real_tables;
static struct table_ops faulty_tables;
static unsigned in_flight, uploads;
static struct slice newest;

static bool is_on(const char *fault) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", getenv("MOCK_DEVICE_FAULTS"), fault);
    if (access(path, F_OK) != 0)
        return false;
    (void)snprintf(path, sizeof path, "%s/%s.met", getenv("MOCK_DEVICE_FAULTS"), fault);
    close(open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    return true;
}

static void block_while(const char *fault) {
    while (is_on(fault))
        usleep(2000);
}

static bool has_memory(struct error *error) {
    return !is_on("no_memory") || error_set(error, STATUS_OVERLOADED, "the device is out of memory");
}

static bool create(struct backend *backend, const struct backend_matrix_spec *spec,
                   struct backend_matrix **matrix, struct error *error) {
    return has_memory(error) && real->matrix_create(backend, spec, matrix, error);
}

static bool pin(struct backend *backend, struct backend_buffer *buffer, struct error *error) {
    block_while("stuck_pinning");
    return has_memory(error) && real->host_register(backend, buffer, error);
}

static bool upload(struct backend *backend, struct backend_matrix *matrix, uint32_t first_row, uint32_t rows,
                   const void *weights, struct error *error) {
    if (uploads++ > 0) /* the first is for the daemon's own checked product */
        block_while("stuck_upload");
    return real->matrix_upload(backend, matrix, first_row, rows, weights, error);
}

static void submit(struct backend *backend, const struct slice *slice) {
    in_flight++;
    newest = *slice;
    if (slice->segment_count > 1)
        (void)is_on("several_segments");
    real->submit(backend, slice);
}

static void flip_a_bit(const struct buffer_ref *result) {
    ((unsigned char *)result->buffer->host)[result->offset + 2] ^= 1;
}

static bool reserve(struct backend *backend, struct backend_table *table, uint32_t slots,
                    struct error *error) {
    return has_memory(error) && real_tables->reserve(backend, table, slots, error);
}

static bool write_submit(struct backend *backend, const struct table_write *write) {
    in_flight++;
    newest.segments = NULL;
    return real_tables->write_submit(backend, write);
}

static bool search_submit(struct backend *backend, struct search_pass *pass) {
    in_flight++;
    newest.segments = NULL;
    return real_tables->search_submit(backend, pass);
}

/* A pass that is to be repeated has a wrong result too. */
static bool search_finish(struct backend *backend, struct search_pass *pass) {
    static bool repeats;
    repeats = !repeats && is_on("repeated_search");
    if (repeats || is_on("wrong_search"))
        flip_a_bit(&pass->segments[0].ids);
    return real_tables->search_finish(backend, pass) && !repeats;
}

static int poll_slices(struct backend *backend, uint64_t now_ns, struct error *error) {
    if (in_flight == 0)
        return 0;
    block_while("stuck_driver");
    if (is_on("illegal_access")) {
        (void)error_set(error, STATUS_DEVICE_FAILED, "the device failed: an illegal memory access");
        return -1;
    }
    if (is_on("endless_kernel")) {
        usleep(1000);
        return 0;
    }
    int completed = real->poll(backend, now_ns, error);
    in_flight -= (unsigned)completed;
    if (in_flight == 0 && newest.segments != NULL && is_on("wrong_result"))
        flip_a_bit(&newest.segments[0].c);
    return completed;
}

bool matmuld_backend_open(const struct backend_config *config, struct backend **backend,
                          struct error *error) {
    block_while("stuck_open");
    if (is_on("no_device"))
        return error_set(error, STATUS_UNAVAILABLE, "there is no device; pass --backend cpu");
    if (!cpu_backend_open(config, backend, error))
        return false;
    real = (*backend)->ops;
    faulty = *real;
    faulty.matrix_upload = upload;
    faulty.matrix_create = create;
    faulty.host_register = pin;
    faulty.submit = submit;
    faulty.poll = poll_slices;
    (*backend)->ops = &faulty;
    real_tables = (*backend)->tables;
    faulty_tables = *real_tables;
    faulty_tables.reserve = reserve;
    faulty_tables.write_submit = write_submit;
    faulty_tables.search_submit = search_submit;
    faulty_tables.search_finish = search_finish;
    (*backend)->tables = &faulty_tables;
    return true;
}

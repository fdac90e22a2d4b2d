#include "daemon/backend/cuda/table_rows.h"

#include <stdlib.h>

#include "daemon/backend/value_type.h"

enum {
    STAGED_BYTES = 512 << 10, /* which the engine copies in about 50 µs */
    STAGED_ALIGNMENT = 16,
    STAGED_ARRAYS = 5,
    ROUNDED_VALUES = 32 << 20, /* in one slice */
    WARPS = TABLE_THREADS / 32,
};

/* The list of pieces, then the centre, two means and a flag. */
static size_t header_bytes(const struct backend_table *table) {
    return sizeof table->pieces + sizeof(float) * (3 * table->device.layout.pitch + 1);
}

static size_t copy_bytes(const struct device_table *device) {
    size_t tiles = (1U << device->layout.piece_shift) / TILE_SLOTS;
    return device->copy_pitch != 0 ? tiles * copy_tile_bytes(device->copy_pitch) : 0;
}

static void count_bytes(struct backend_table *table) {
    table->bytes = header_bytes(table) +
                   table->piece_count * (table->device.layout.piece_bytes + copy_bytes(&table->device));
}

bool gpu_table_create(struct table_kernels *kernels, const struct backend_table_spec *spec,
                      struct backend_table **created, struct error *error) {
    struct backend_table *table = calloc(1, sizeof *table);
    if (table == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of host memory for another table");
    pthread_mutex_init(&table->lock, NULL);
    struct device_table *device = &table->device;
    device->layout =
        table_layout_of(spec->metric, value_type_of(spec->dtype), spec->dim, spec->attribute_count);
    /* The screen needs room for its fewest queries in shared memory, and a copy smaller than the rows. */
    uint32_t copy_pitch = round_up(spec->dim, COPY_CHUNK);
    if (!spec->unscreened && copy_pitch < device->layout.row_bytes &&
        SCREEN_QUERIES * round_up(copy_pitch, SCREEN_DEPTH) <= kernels->table[TABLE_SCREEN_8].shared_bytes)
        device->copy_pitch = copy_pitch;

    uint64_t header = 0;
    bool allocated = gpu_allocate(kernels->gpu, header_bytes(table), 0, &header, error);
    device->pieces = gpu_pointer(header);
    if (!allocated) {
        gpu_table_destroy(kernels->gpu, table);
        return false;
    }
    device->centre = (float *)(device->pieces + TABLE_PIECES_MAX);
    device->mean = device->centre + device->layout.pitch;
    device->new_mean = device->mean + device->layout.pitch;
    device->has_drifted = (uint32_t *)(device->new_mean + device->layout.pitch);
    count_bytes(table);
    *created = table;
    return true;
}

static bool allocate(struct gpu *gpu, size_t bytes, char **memory, struct error *error) {
    uint64_t address = 0;
    bool allocated = gpu_allocate(gpu, bytes, 0, &address, error);
    *memory = gpu_pointer(address);
    return allocated;
}

static void release(struct gpu *gpu, size_t bytes, char **memory) {
    gpu_free(gpu, (uintptr_t)*memory, bytes);
    *memory = NULL;
}

static void release_pieces(struct gpu *gpu, struct backend_table *table, uint32_t first, uint32_t end) {
    for (struct table_piece *piece = table->pieces + first; piece < table->pieces + end; piece++) {
        release(gpu, table->device.layout.piece_bytes, &piece->rows);
        release(gpu, copy_bytes(&table->device), &piece->copy);
    }
}

static bool add_pieces(struct gpu *gpu, struct backend_table *table, uint32_t end, struct error *error) {
    const struct device_table *device = &table->device;
    const char *doing = "growing a table";
    uint32_t first = table->piece_count;
    bool added = true;
    for (struct table_piece *piece = table->pieces + first; added && piece < table->pieces + end; piece++)
        added = allocate(gpu, device->layout.piece_bytes, &piece->rows, error) &&
                (device->copy_pitch == 0 || allocate(gpu, copy_bytes(device), &piece->copy, error));
    added = added &&
            gpu_check(cudaMemcpyAsync(device->pieces + first, table->pieces + first,
                                      (end - first) * sizeof *table->pieces, cudaMemcpyHostToDevice,
                                      gpu->loader_stream),
                      doing, error) &&
            gpu_check(cudaStreamSynchronize(gpu->loader_stream), doing, error);
    if (added)
        table->piece_count = end;
    else
        release_pieces(gpu, table, first, end);
    return added;
}

static void drop_copy(struct table_kernels *kernels, struct backend_table *table) {
    size_t bytes = copy_bytes(&table->device);
    pthread_mutex_lock(&table->lock);
    table->device.copy_pitch = 0;
    pthread_mutex_unlock(&table->lock);
    (void)cudaStreamSynchronize(kernels->stream);
    for (uint32_t i = 0; i < table->piece_count; i++)
        release(kernels->gpu, bytes, &table->pieces[i].copy);
    gpu_note(kernels->gpu,
             "the GPU has no room for a table's int8 copy, so its searches will score every row");
}

static bool fits_without_copy(struct gpu *gpu, const struct backend_table *table, uint32_t pieces) {
    size_t free_bytes = 0, total_bytes = 0;
    if (gpu->pool != NULL)
        (void)cudaMemPoolTrimTo(gpu->pool, 0);
    return table->device.copy_pitch != 0 && cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess &&
           (uint64_t)(pieces - table->piece_count) * table->device.layout.piece_bytes <=
               free_bytes + table->piece_count * copy_bytes(&table->device);
}

bool gpu_table_grow(struct table_kernels *kernels, struct backend_table *table, uint32_t pieces,
                    struct error *error) {
    if (pieces > TABLE_PIECES_MAX)
        return error_set(error, STATUS_OVERLOADED, "a table of this width has at most %llu rows",
                         (unsigned long long)TABLE_PIECES_MAX << table->device.layout.piece_shift);
    bool grown = add_pieces(kernels->gpu, table, pieces, error);
    if (!grown && error->status == STATUS_OVERLOADED && fits_without_copy(kernels->gpu, table, pieces)) {
        drop_copy(kernels, table);
        grown = add_pieces(kernels->gpu, table, pieces, error);
    }
    count_bytes(table);
    return grown;
}

void gpu_table_destroy(struct gpu *gpu, struct backend_table *table) {
    release_pieces(gpu, table, 0, table->piece_count);
    gpu_free(gpu, (uintptr_t)table->device.pieces, header_bytes(table));
    pthread_mutex_destroy(&table->lock);
    free(table);
}

bool write_staging_open(struct write_staging *staging, struct gpu *gpu, struct error *error) {
    return gpu_allocate_host((size_t)BACKEND_IN_FLIGHT * STAGED_BYTES, (void **)&staging->host, error) &&
           gpu_allocate(gpu, STAGED_BYTES, 0, &staging->device, error);
}

void write_staging_close(struct write_staging *staging, struct gpu *gpu) {
    if (staging->host != NULL)
        (void)cudaFreeHost(staging->host);
    gpu_free(gpu, staging->device, STAGED_BYTES);
}

struct staged {
    struct write_step step;
    char *host;
    uint64_t device;
    size_t bytes;
};

/* Adds the step's rows of an array, and returns where they will be on the device. */
static const void *stage(struct staged *staged, const void *array, size_t row_bytes) {
    if (array == NULL)
        return NULL;
    size_t at = staged->bytes, bytes = staged->step.count * row_bytes;
    memcpy(staged->host + at, (const char *)array + staged->step.first * row_bytes, bytes);
    staged->bytes += round_up(bytes, STAGED_ALIGNMENT);
    return gpu_pointer(staged->device + at);
}

bool gpu_table_write(struct table_kernels *kernels, struct write_staging *staging,
                     const struct table_write *write) {
    struct backend_table *table = write->table;
    const struct table_layout *layout = &table->device.layout;
    size_t vector_bytes = (size_t)layout->row_bytes / layout->pitch * layout->dim;
    size_t keys_bytes = sizeof *write->attributes * layout->attribute_count;
    size_t row_bytes = sizeof *write->slots + sizeof *write->ids + sizeof *write->present + keys_bytes +
                       (write->vectors != NULL ? vector_bytes : 0);
    bool has_copy = table->device.copy_pitch != 0;
    struct write_step step = write_next_step(&table->progress, write, has_copy,
                                             (STAGED_BYTES - STAGED_ARRAYS * STAGED_ALIGNMENT) / row_bytes,
                                             ROUNDED_VALUES / layout->pitch);
    struct write_params params = {.table = table->device, .first = step.first, .count = step.count};
    struct launch launch = {.blocks_x = divide_up(step.count, WARPS), .threads = TABLE_THREADS};
    if (step.stage == WRITE_FIND_CENTRE) {
        table_launch(kernels, TABLE_FIND_CENTRE, (struct launch){.blocks_x = 1, .threads = CENTRE_THREADS},
                     &params);
    } else if (step.stage == WRITE_ROUND_AGAIN) {
        if (has_copy)
            table_launch(kernels, TABLE_ROUND_AGAIN, launch, &params);
    } else {
        staging->next = (staging->next + 1) % BACKEND_IN_FLIGHT;
        struct staged staged = {step, staging->host + (size_t)staging->next * STAGED_BYTES, staging->device,
                                0};
        params.slots = stage(&staged, write->slots, sizeof *write->slots);
        params.ids = stage(&staged, write->ids, sizeof *write->ids);
        params.attributes = stage(&staged, write->attributes, keys_bytes);
        params.present = stage(&staged, write->present, sizeof *write->present);
        params.vectors = stage(&staged, write->vectors, vector_bytes);
        if (kernels->failure == cudaSuccess)
            kernels->failure = cudaMemcpyAsync(gpu_pointer(staged.device), staged.host, staged.bytes,
                                               cudaMemcpyHostToDevice, kernels->stream);
        table_launch(kernels, TABLE_STORE_ROWS, launch, &params);
    }
    return step.is_last;
}

#include "daemon/loader/loaded.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/loader/check.h"
#include "daemon/loader/converter.h"
#include "daemon/support/log.h"
#include "proto/clock.h"

static struct backend *lock(struct device *device, uint64_t bytes) {
    pthread_mutex_lock(&device->mutex);
    device->calls.bytes = bytes;
    device->calls.count++;
    return device->backend;
}

static bool unlock(struct device *device, bool result) {
    device->calls.count++;
    pthread_mutex_unlock(&device->mutex);
    return result;
}

static void destroy(struct loader_job *job) {
    struct loaded *loaded = CONTAINER_OF(job, struct loaded, destruction);
    if (loaded->owner) {
        matrix_release(loaded->owner);
    } else if (loaded->matrix.storage) {
        struct backend *backend = lock(loaded->device, 0);
        backend->ops->matrix_destroy(backend, loaded->matrix.storage);
        unlock(loaded->device, true);
    }
    definition_release(loaded->info.definition);
    free(loaded);
}

static void queue_destruction(struct matrix *matrix) {
    struct loaded *loaded = loaded_of(matrix);
    job_thread_add(&loaded->device->cleanup, &loaded->destruction);
}

static struct loaded *create(struct device *device, const struct version_info *info, struct error *error) {
    static const char *const origin_names[] = {"config", "put", "unsaved_put"};
    struct loaded *loaded = malloc(sizeof *loaded);
    if (!loaded) {
        error_set(error, STATUS_OVERLOADED, "out of memory");
        return NULL;
    }
    *loaded = (struct loaded){.info = *info, .device = device, .destruction.run = destroy};
    atomic_fetch_add(&info->definition->references, 1);
    const struct matrix_entry *entry = &info->definition->entry;
    struct matrix *matrix = &loaded->matrix;
    memcpy(matrix->name, entry->name, sizeof matrix->name);
    memcpy(matrix->label, info->origin == ORIGIN_CONFIG ? info->configured_label : info->label,
           sizeof matrix->label);
    matrix->source = origin_names[info->origin];
    matrix->epilogue = entry->epilogue_ir ? basename(entry->epilogue_ir) : entry->epilogue;
    matrix->writable = entry->writable;
    matrix->normalize = entry->normalize;
    atomic_init(&matrix->references, 1);
    matrix->release = queue_destruction;
    return loaded;
}

bool loaded_share(struct loaded *serving, const struct version_info *info, struct matrix **matrix,
                  struct error *error) {
    struct loaded *loaded = create(serving->device, info, error);
    if (!loaded)
        return false;
    const struct matrix *owner = loaded->owner = serving->owner ? serving->owner : &serving->matrix;
    matrix_retain(loaded->owner);
    *matrix = &loaded->matrix;
    loaded->matrix.version = owner->version;
    loaded->matrix.n = owner->n;
    loaded->matrix.k = owner->k;
    loaded->matrix.dtype = owner->dtype;
    loaded->matrix.narrowed_from = owner->narrowed_from;
    loaded->matrix.storage = owner->storage;
    return true;
}

static bool allocate(struct loaded *loaded, const float *vectors, struct error *error) {
    struct matrix *matrix = &loaded->matrix;
    const struct definition *definition = loaded->info.definition;
    struct backend_matrix_spec spec = {.n = matrix->n,
                                       .k = matrix->k,
                                       .dtype = matrix->dtype,
                                       .normalize = matrix->normalize,
                                       .vector_count = definition->entry.vector_count,
                                       .vectors = vectors,
                                       .epilogue = definition->epilogue,
                                       .linked_kernels = definition->linked_kernels,
                                       .linked_kernels_bytes = definition->linked_kernels_bytes};
    if (spec.epilogue && !epilogue_check_columns(spec.epilogue, spec.n, error))
        return false;
    struct backend *backend = lock(loaded->device, (uint64_t)spec.n * spec.k * dtype_bytes(spec.dtype));
    struct backend_matrix *created = NULL;
    if (!unlock(loaded->device, backend->ops->matrix_create(backend, &spec, &created, error)))
        return false;
    matrix->storage = created;
    return true;
}

static bool upload_rows(struct loaded *loaded, uint32_t first, uint32_t rows, const void *weights,
                        struct error *error) {
    struct backend *backend = lock(loaded->device, 0);
    return unlock(loaded->device,
                  backend->ops->matrix_upload(backend, loaded->matrix.storage, first, rows, weights, error));
}

/* The version covers the weights as the device holds them, so the file's format and layout play no part. */
static bool upload(struct loaded *loaded, const struct load_inputs *inputs, struct check *check,
                   struct progress *progress, struct error *error) {
    struct matrix *matrix = &loaded->matrix;
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    const uint64_t preamble[] = {matrix->n, matrix->k, matrix->dtype, loaded->info.vectors_hash};
    (void)XXH3_64bits_reset(hash);
    (void)XXH3_64bits_update(hash, preamble, sizeof preamble);

    uint64_t row_bytes = matrix->k * dtype_bytes(matrix->dtype);
    struct converter converter;
    bool ok = converter_open(inputs->source, matrix->normalize, &converter, error);
    for (uint32_t first = 0, rows = 0; ok && first < matrix->n; first += rows) {
        rows = matrix->n - first < converter.step_rows ? matrix->n - first : converter.step_rows;
        progress_set_bytes(progress, first * row_bytes, matrix->n * row_bytes);
        ok = progress_step(progress, error) && converter_step(&converter, first, rows, error) &&
             (!inputs->writer ||
              put_writer_append(inputs->writer, converter.raw, rows * inputs->source->row_bytes, error)) &&
             upload_rows(loaded, first, rows, converter.weights, error);
        if (ok) {
            (void)XXH3_64bits_update(hash, converter.weights, rows * row_bytes);
            check_observe(check, first, rows, converter.weights);
        }
    }
    progress_set_bytes(progress, matrix->n * row_bytes, matrix->n * row_bytes);
    converter_close(&converter);
    matrix->version = XXH3_64bits_digest(hash);
    (void)XXH3_freeState(hash);
    return ok;
}

static bool plan_and_check(struct loaded *loaded, const struct check *check, struct error *error) {
    struct backend *backend = lock(loaded->device, 0);
    if (!unlock(loaded->device, backend->ops->matrix_plan(backend, loaded->matrix.storage, error)))
        return false;
    /* The engine checks one matrix at a time, and has a clock of its own for a hang. */
    pthread_mutex_lock(&loaded->device->mutex);
    bool passed = check_run(check, loaded->device->engine, &loaded->matrix, error);
    pthread_mutex_unlock(&loaded->device->mutex);
    return passed;
}

static void log_built(const struct matrix *matrix, const char *from, uint64_t start_ns) {
    log_line(LEVEL_INFO, "matrix \"%s\": loaded %ux%u %s%s%s from %s in %" PRIu64 " ms, version %016" PRIx64,
             matrix->name, matrix->n, matrix->k, dtype_name(matrix->dtype),
             matrix->narrowed_from ? ", narrowed from " : "",
             matrix->narrowed_from ? matrix->narrowed_from : "", from, (clock_now_ns() - start_ns) / 1000000,
             matrix->version);
}

bool loaded_build(struct device *device, const struct version_info *info, const struct load_inputs *inputs,
                  struct progress *progress, struct matrix **matrix, struct error *error) {
    uint64_t start_ns = clock_now_ns();
    struct loaded *loaded = create(device, info, error);
    if (!loaded)
        return false;
    struct matrix *built = &loaded->matrix;
    built->n = inputs->source->n;
    built->k = inputs->source->k;
    built->dtype = inputs->source->dtype;
    built->narrowed_from = inputs->source->narrowed_from;

    struct check check;
    check_begin(&check, built, info->definition, inputs->vectors);
    if (progress_step(progress, error) && allocate(loaded, inputs->vectors, error) &&
        upload(loaded, inputs, &check, progress, error) && progress_step(progress, error) &&
        plan_and_check(loaded, &check, error)) {
        log_built(built, inputs->source->origin, start_ns);
        *matrix = built;
        return true;
    }
    if (error->status == STATUS_DEVICE_FAILED)
        engine_fail(device->engine, error);
    matrix_release(built);
    return false;
}

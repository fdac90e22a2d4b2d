#include "daemon/loader/loaded.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/loader/check.h"
#include "daemon/loader/converter.h"
#include "daemon/support/log.h"
#include "proto/clock.h"

/* How often a load starts over because one of its files changed meanwhile. */
enum { ATTEMPTS = 3 };

static void destroy(struct loader_job *job) {
    struct loaded *loaded = CONTAINER_OF(job, struct loaded, destruction);
    struct backend *backend = loaded->workshop->backend;
    if (loaded->matrix.storage)
        backend->ops->matrix_destroy(backend, loaded->matrix.storage);
    recipe_release(loaded->recipe);
    free(loaded);
}

static void hand_back(struct matrix *matrix) {
    struct loaded *loaded = loaded_of(matrix);
    worker_add_job(&loaded->workshop->worker, &loaded->destruction);
}

static void describe(struct matrix *matrix, const struct matrix_entry *entry, const struct source *source,
                     const char *label) {
    (void)snprintf(matrix->name, sizeof matrix->name, "%s", entry->name);
    (void)snprintf(matrix->label, sizeof matrix->label, "%s", label ? label : "");
    matrix->source = "config";
    matrix->n = source->n;
    matrix->k = source->k;
    matrix->dtype = source->dtype;
    matrix->narrowed_from = source->narrowed_from;
    matrix->epilogue = entry->epilogue_ir ? basename(entry->epilogue_ir) : entry->epilogue;
    matrix->writable = entry->writable;
    matrix->normalize = entry->normalize;
    atomic_init(&matrix->references, 1);
    matrix->release = hand_back;
}

static bool create_on_device(struct loaded *loaded, struct error *error) {
    struct matrix *matrix = &loaded->matrix;
    const struct recipe *recipe = loaded->recipe;
    struct backend_matrix_spec spec = {.n = matrix->n,
                                       .k = matrix->k,
                                       .dtype = matrix->dtype,
                                       .normalize = matrix->normalize,
                                       .vector_count = recipe->entry.vector_count,
                                       .vectors = recipe->vectors,
                                       .epilogue = recipe->epilogue,
                                       .linked_kernels = recipe->linked_kernels,
                                       .linked_kernels_bytes = recipe->linked_kernels_bytes};
    struct backend *backend = loaded->workshop->backend;
    struct backend_matrix *created = NULL;
    if ((spec.epilogue && !epilogue_check_columns(spec.epilogue, spec.n, error)) ||
        !backend->ops->matrix_create(backend, &spec, &created, error))
        return false;
    matrix->storage = created;
    return true;
}

static bool stream(struct loaded *loaded, struct converter *converter, XXH3_state_t *hash,
                   struct check *check, struct error *error) {
    struct matrix *matrix = &loaded->matrix;
    struct workshop *workshop = loaded->workshop;
    uint64_t row_bytes = matrix->k * dtype_bytes(matrix->dtype);
    for (uint32_t first = 0, rows = 0; first < matrix->n; first += rows) {
        rows = matrix->n - first < converter->step_rows ? matrix->n - first : converter->step_rows;
        if (!worker_step(&workshop->worker, error) || !converter_step(converter, first, rows, error) ||
            !workshop->backend->ops->matrix_upload(workshop->backend, matrix->storage, first, rows,
                                                   converter->weights, error))
            return false;
        (void)XXH3_64bits_update(hash, converter->weights, rows * row_bytes);
        check_observe(check, first, rows, converter->weights);
        worker_show_bytes(&workshop->worker, (first + rows) * row_bytes, matrix->n * row_bytes);
    }
    return true;
}

/* The version covers the weights as the device holds them, so the file's format and layout play no part. */
static bool upload(struct loaded *loaded, struct source *source, struct check *check, struct error *error) {
    struct matrix *matrix = &loaded->matrix;
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    const uint64_t preamble[] = {matrix->n, matrix->k, matrix->dtype, loaded->recipe->hash};
    (void)XXH3_64bits_reset(hash);
    (void)XXH3_64bits_update(hash, preamble, sizeof preamble);

    struct converter converter;
    bool ok = converter_open(source, matrix->normalize, &converter, error) &&
              stream(loaded, &converter, hash, check, error);
    converter_close(&converter);
    matrix->version = XXH3_64bits_digest(hash);
    (void)XXH3_freeState(hash);
    return ok;
}

static bool build(struct workshop *workshop, struct recipe *recipe, struct source *source, const char *label,
                  struct matrix **built, struct error *error) {
    struct loaded *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    loaded->workshop = workshop;
    loaded->destruction.run = destroy;
    loaded->recipe = recipe;
    recipe->references++;
    struct matrix *matrix = &loaded->matrix;
    describe(matrix, &recipe->entry, source, label);

    struct check check;
    check_begin(&check, matrix);
    if (worker_step(&workshop->worker, error) && create_on_device(loaded, error) &&
        upload(loaded, source, &check, error) && worker_step(&workshop->worker, error) &&
        workshop->backend->ops->matrix_plan(workshop->backend, matrix->storage, error) &&
        worker_step(&workshop->worker, error) && check_run(&check, workshop->engine, matrix, recipe, error)) {
        *built = matrix;
        return true;
    }
    if (error->status == STATUS_DEVICE_FAILED)
        engine_fail(workshop->engine, error);
    matrix_release(matrix);
    return false;
}

static void log_built(const struct matrix *matrix, const char *origin, uint64_t start_ns) {
    log_line(LEVEL_INFO, "matrix \"%s\": loaded %ux%u %s%s%s from %s in %" PRIu64 " ms, version %016" PRIx64,
             matrix->name, matrix->n, matrix->k, dtype_name(matrix->dtype),
             matrix->narrowed_from ? ", narrowed from " : "",
             matrix->narrowed_from ? matrix->narrowed_from : "", origin,
             (clock_now_ns() - start_ns) / 1000000, matrix->version);
}

/* A file that changed meanwhile voids the result, and explains any failure: `again` says so. */
static bool attempt(struct workshop *workshop, struct recipe *recipe, struct matrix **matrix, bool *again,
                    struct error *error) {
    uint64_t start_ns = clock_now_ns();
    struct source source;
    bool ok = source_open_entry(&recipe->entry, &recipe->stamps, &workshop->worker, &source, error) &&
              recipe_prepare(recipe, &source, &workshop->backend->info, &workshop->worker, error) &&
              build(workshop, recipe, &source, recipe->entry.label, matrix, error);
    source_close(&source);
    recipe_trim(recipe);

    const char *changed = stamps_close(&recipe->stamps);
    *again =
        changed && (ok || (error->status != STATUS_UNAVAILABLE && error->status != STATUS_DEVICE_FAILED));
    if (ok && *again)
        matrix_release(*matrix);
    if (*again)
        return error_set(error, STATUS_BAD_REQUEST,
                         "%s kept changing while it was read; write new weights under another name, rename "
                         "them into place, and try again",
                         changed);
    if (ok)
        log_built(*matrix, source.origin, start_ns);
    return ok;
}

bool loaded_preview(struct workshop *workshop, const struct matrix_entry *entry, struct error *error) {
    struct stamps stamps = {0};
    struct source source;
    bool ok = source_open_entry(entry, &stamps, &workshop->worker, &source, error);
    source_close(&source);
    bool rewritten = stamps_close(&stamps) != NULL; /* then the load itself will judge */
    stamps_free(&stamps);
    return (ok || rewritten) && worker_step(&workshop->worker, error);
}

bool loaded_from_entry(struct workshop *workshop, const struct matrix_entry *entry, struct matrix **matrix,
                       struct error *error) {
    bool ok = false;
    bool again = true;
    for (int i = 0; i < ATTEMPTS && again; i++) {
        struct recipe *recipe = NULL;
        if (!recipe_create(entry, &recipe, error))
            return false;
        ok = attempt(workshop, recipe, matrix, &again, error);
        recipe_release(recipe);
    }
    return ok;
}

bool loaded_from_put(struct loaded *replaced, const struct load_put *put, const char *label,
                     struct matrix **matrix, struct error *error) {
    uint64_t start_ns = clock_now_ns();
    struct recipe *recipe = replaced->recipe;
    struct source source;
    if (!source_open_put(put, replaced->matrix.dtype, &source, error))
        return false;
    if (recipe->entry.vector_count > 0 && source.n != recipe->vector_length)
        return error_set(error, STATUS_SHAPE_MISMATCH, "B must have N=%u rows to go with its vectors, got %u",
                         recipe->vector_length, source.n);
    if (!build(replaced->workshop, recipe, &source, label, matrix, error))
        return false;
    loaded_of(*matrix)->from_put = true;
    (*matrix)->source = "unsaved_put";
    log_built(*matrix, source.origin, start_ns);
    return true;
}

bool loaded_is_current(const struct loaded *loaded, const struct matrix_entry *entry) {
    return matrix_entry_equal(&loaded->recipe->entry, entry) && stamps_are_current(&loaded->recipe->stamps);
}

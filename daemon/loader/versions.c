#include "daemon/loader/versions.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/loader/vectors.h"

/* How often a load starts over because one of its files changed meanwhile. */
enum { ATTEMPTS = 3 };

/* One try at loading a config entry. */
struct attempt {
    const struct load_context *context;
    struct loaded *serving; /* may be NULL */
    bool ignores_puts;
    struct version_info info;
    struct source source;
    struct saved_put saved;
    float *vectors;
};

static const char *label_of(const struct matrix_entry *entry) {
    return entry->label ? entry->label : "";
}

static uint64_t hash_vectors(const struct definition *definition, const float *vectors, size_t n) {
    size_t bytes = n * definition->entry.vector_count * sizeof(float);
    return definition->epilogue ? XXH3_64bits_withSeed(vectors, bytes, definition->hash) : definition->hash;
}

static bool differs_only_in_label(const struct loaded *serving, const struct matrix_entry *entry) {
    const struct definition *definition = serving->info.definition;
    return matrix_entry_equal_but_for_label(&definition->entry, entry) &&
           serving->info.weights_hash == definition->weights_hash &&
           input_files_are_unchanged(&definition->files);
}

bool version_is_current(const struct loaded *serving, const struct matrix_entry *entry) {
    return strcmp(serving->info.configured_label, label_of(entry)) == 0 &&
           differs_only_in_label(serving, entry);
}

/* Reads the header of the entry's weights, and all of them if `hash` is not NULL. */
static bool examine(const struct matrix_entry *entry, struct progress *progress, uint64_t *hash,
                    bool *rewritten, struct error *error) {
    struct input_files files = {0};
    struct source source;
    bool ok = source_open_entry(entry, &files, progress, &source, error) &&
              (!hash || source_hash(&source, progress, hash, error));
    source_close(&source);
    *rewritten = input_files_close(&files) != NULL;
    input_files_free(&files);
    return ok;
}

bool version_check_header(const struct matrix_entry *entry, struct progress *progress, struct error *error) {
    bool rewritten = false; /* then the load itself will tell */
    return (examine(entry, progress, NULL, &rewritten, error) || rewritten) && progress_step(progress, error);
}

/* Whether the serving version came from these configured weights, or replaced them, and the new entry would
 * treat its weights in the same way. */
static bool has_same_weights(const struct attempt *attempt) {
    if (!attempt->serving || attempt->info.weights_hash == 0)
        return false;
    const struct version_info *old = &attempt->serving->info;
    const struct definition *definition = attempt->info.definition;
    return old->weights_hash == attempt->info.weights_hash && old->definition->hash == definition->hash &&
           attempt->serving->matrix.dtype == attempt->source.dtype &&
           (old->origin != ORIGIN_CONFIG ||
            old->definition->entry.transposed == definition->entry.transposed);
}

/* Leaves the put's weights in place of the configured ones. */
static bool switch_to_saved_put(struct attempt *attempt, struct error *error) {
    struct matrix_entry entry = {
        .file = attempt->saved.path, .tensor = "weights", .dtype = attempt->source.dtype};
    attempt->info.origin = ORIGIN_PUT;
    memcpy(attempt->info.label, attempt->saved.label, sizeof attempt->info.label);
    source_close(&attempt->source);
    return source_open_entry(&entry, &attempt->saved.files, attempt->context->progress, &attempt->source,
                             error);
}

/* A vector that the entry has gained since the put comes from the config. */
static bool read_vectors(struct attempt *attempt, struct error *error) {
    struct definition *definition = attempt->info.definition;
    const struct matrix_entry *entry = &definition->entry;
    bool ok = vectors_allocate(entry, &attempt->source, &attempt->vectors, error);
    for (uint32_t i = 0; ok && i < entry->vector_count; i++) {
        const char *saved = attempt->info.origin == ORIGIN_PUT ? attempt->saved.vector_tensors[i] : NULL;
        struct tensor_query query = {saved ? attempt->saved.path : entry->vectors[i].file,
                                     saved ? saved : entry->vectors[i].tensor, 1, entry->dtype == DTYPE_BF16};
        ok = vectors_read(&query, saved ? &attempt->saved.files : &definition->files, &attempt->source,
                          attempt->context->progress, attempt->vectors + i, entry->vector_count, error) ||
             error_prefix(error, "vector \"%s\": ", entry->vectors[i].name);
    }
    if (ok)
        attempt->info.vectors_hash = hash_vectors(definition, attempt->vectors, attempt->source.n);
    return ok;
}

/* The hash takes one more pass over the file, so it is only for matrices that may have a put, and for files
 * whose times cannot be trusted. */
static bool open_entry(struct attempt *attempt, bool has_saved_put, struct error *error) {
    struct definition *definition = attempt->info.definition;
    struct progress *progress = attempt->context->progress;
    if (!source_open_entry(&definition->entry, &definition->files, progress, &attempt->source, error) ||
        !definition_compile(definition, &attempt->context->device->backend->info, progress, error))
        return false;
    bool needs_hash = definition->entry.writable || has_saved_put ||
                      !input_files_are_unchanged(&definition->files) ||
                      (attempt->serving && attempt->serving->info.origin != ORIGIN_CONFIG);
    if (needs_hash && !source_hash(&attempt->source, progress, &definition->weights_hash, error))
        return false;
    attempt->info.weights_hash = definition->weights_hash;
    return true;
}

static bool choose_and_build(struct attempt *attempt, struct next_version *next, struct error *error) {
    const struct load_context *context = attempt->context;
    const struct matrix_entry *entry = &attempt->info.definition->entry;
    struct loaded *serving = attempt->serving;
    bool has_saved_put =
        !attempt->ignores_puts && saved_put_find(context->state, entry->name, &attempt->saved);
    if (!open_entry(attempt, has_saved_put, error))
        return false;

    bool same_weights = has_same_weights(attempt);
    if (same_weights && serving->info.origin != ORIGIN_CONFIG && !attempt->ignores_puts) {
        attempt->info.origin = serving->info.origin;
        attempt->info.vectors_hash = serving->info.vectors_hash;
        memcpy(attempt->info.label, serving->info.label, sizeof attempt->info.label);
        return loaded_share(serving, &attempt->info, &next->matrix, error);
    }
    if (has_saved_put && !saved_put_open(&attempt->saved, entry, context->progress, error))
        return false;
    next->ends_saved_put = has_saved_put && attempt->saved.replaced_hash != attempt->info.weights_hash;
    if (has_saved_put && !next->ends_saved_put && !switch_to_saved_put(attempt, error))
        return false;

    struct load_inputs inputs = {.source = &attempt->source};
    bool ok = read_vectors(attempt, error);
    inputs.vectors = attempt->vectors;
    if (ok && same_weights && serving->info.origin == ORIGIN_CONFIG &&
        attempt->info.origin == ORIGIN_CONFIG && serving->info.vectors_hash == attempt->info.vectors_hash)
        return loaded_share(serving, &attempt->info, &next->matrix, error);
    ok =
        ok && loaded_build(context->device, &attempt->info, &inputs, context->progress, &next->matrix, error);
    return ok ||
           (attempt->info.origin == ORIGIN_PUT &&
            error_prefix(error, "its saved put, which revert or deleting %s would discard, does not load: ",
                         attempt->saved.path));
}

/* A file that changed meanwhile voids the result, and explains any failure: `again` says so. */
static bool try_entry(struct attempt *attempt, struct next_version *next, bool *again, struct error *error) {
    *next = (struct next_version){0};
    bool ok = choose_and_build(attempt, next, error);
    source_close(&attempt->source);
    saved_put_close(&attempt->saved);
    free(attempt->vectors);

    const char *changed = input_files_close(&attempt->info.definition->files);
    *again =
        changed && (ok || (error->status != STATUS_UNAVAILABLE && error->status != STATUS_DEVICE_FAILED));
    if (!*again)
        return ok;
    if (ok)
        matrix_release(next->matrix);
    next->matrix = NULL;
    return error_set(error, STATUS_TIMEOUT,
                     "%s kept changing while it was read; write new weights under another name, rename "
                     "them into place, and try again",
                     changed);
}

static bool load_entry(const struct attempt *first, const struct matrix_entry *entry, const char *label,
                       struct next_version *next, struct error *error) {
    bool ok = false;
    bool again = true;
    for (int i = 0; i < ATTEMPTS && again; i++) {
        struct attempt attempt = *first;
        (void)snprintf(attempt.info.configured_label, sizeof attempt.info.configured_label, "%s", label);
        if (!definition_create(entry, &attempt.info.definition, error))
            return false;
        ok = try_entry(&attempt, next, &again, error);
        definition_release(attempt.info.definition);
    }
    return ok;
}

bool version_from_entry(const struct load_context *context, const struct matrix_entry *entry,
                        struct loaded *serving, struct next_version *next, struct error *error) {
    if (serving && differs_only_in_label(serving, entry)) {
        struct version_info info = serving->info;
        (void)snprintf(info.configured_label, sizeof info.configured_label, "%s", label_of(entry));
        return loaded_share(serving, &info, &next->matrix, error);
    }
    return load_entry(&(struct attempt){.context = context, .serving = serving}, entry, label_of(entry), next,
                      error);
}

bool version_from_revert(const struct load_context *context, struct loaded *serving, struct matrix **matrix,
                         struct error *error) {
    const struct matrix_entry *entry = &serving->info.definition->entry;
    struct next_version next = {0};
    if (!load_entry(&(struct attempt){.context = context, .serving = serving, .ignores_puts = true}, entry,
                    serving->info.configured_label, &next, error))
        return false;
    bool ok = saved_put_remove(context->state, entry->name, error);
    struct saved_put left = {0};
    if (!ok && saved_put_find(context->state, entry->name, &left))
        matrix_release(next.matrix);
    else
        *matrix = next.matrix;
    return ok;
}

/* A put replaces the file as it is now, so that a change from before the put, which no reload has seen, does
 * not end it. A file that cannot be read counts as it was last read. */
static uint64_t current_weights_hash(const struct loaded *serving, struct progress *progress) {
    const struct definition *definition = serving->info.definition;
    if (input_files_are_unchanged(&definition->files))
        return definition->weights_hash;
    uint64_t hash = 0;
    bool rewritten = false;
    struct error ignored;
    return examine(&definition->entry, progress, &hash, &rewritten, &ignored) && !rewritten
               ? hash
               : serving->info.weights_hash;
}

static bool build_and_save(const struct load_context *context, const struct version_info *info,
                           struct load_inputs inputs, struct matrix **matrix, struct error *error) {
    struct put_writer writer;
    struct matrix *built = NULL;
    inputs.writer = &writer;
    bool ok = put_writer_open(&writer, context->state, &info->definition->entry, inputs.source,
                              inputs.vectors, info->label, info->weights_hash, error) &&
              loaded_build(context->device, info, &inputs, context->progress, &built, error) &&
              put_writer_commit(&writer, error);
    put_writer_close(&writer, &context->device->cleanup);
    if (writer.renamed)
        *matrix = built;
    else if (built)
        matrix_release(built);
    return ok;
}

bool version_from_put(const struct load_context *context, struct loaded *serving, const struct load *load,
                      struct matrix **matrix, struct error *error) {
    const struct load_put *put = &load->put;
    struct version_info info = serving->info;
    const struct matrix_entry *entry = &info.definition->entry;
    if (entry->transposed && !put->has_layout)
        return error_set(
            error, STATUS_BAD_REQUEST,
            "its entry has \"layout\": \"kn\", so a put must name its layout: \"kn\" if it sends "
            "[K,N] as the file holds it, or \"nk\" if it sends [N,K]");
    struct source source;
    float *vectors = NULL;
    bool ok = source_open_put(put, serving->matrix.dtype, &source, error) &&
              vectors_allocate(entry, &source, &vectors, error) &&
              vectors_from_put(entry, &source, vectors, error);
    if (ok) {
        info.origin = put->durable ? ORIGIN_PUT : ORIGIN_UNSAVED_PUT;
        info.vectors_hash = hash_vectors(info.definition, vectors, source.n);
        info.weights_hash =
            put->durable ? current_weights_hash(serving, context->progress) : info.weights_hash;
        memcpy(info.label, load->label, sizeof info.label);
        struct load_inputs inputs = {.source = &source, .vectors = vectors};
        ok = put->durable ? build_and_save(context, &info, inputs, matrix, error)
                          : loaded_build(context->device, &info, &inputs, context->progress, matrix, error);
    }
    source_close(&source);
    free(vectors);
    return ok;
}

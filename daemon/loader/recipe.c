#include "daemon/loader/recipe.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/loader/vectors.h"
#include "daemon/support/file.h"
#include "daemon/support/log.h"

/* Each part is hashed by itself, with its length, so that no two lists of parts run together. */
static void absorb(uint64_t *hash, const void *bytes, size_t size) {
    *hash = XXH3_64bits_withSeed(bytes, size, *hash);
}

bool recipe_create(const struct matrix_entry *entry, struct recipe **recipe, struct error *error) {
    *recipe = calloc(1, sizeof **recipe);
    if (!*recipe)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    (*recipe)->references = 1;
    if (matrix_entry_copy(entry, &(*recipe)->entry, error))
        return true;
    free(*recipe);
    *recipe = NULL;
    return false;
}

/* `ir_fd` is the entry's open `epilogue_ir`, or -1 for an expression. */
static bool make_epilogue(const struct matrix_entry *entry, int ir_fd, struct epilogue **epilogue,
                          uint64_t *hash, struct error *error) {
    const char *names[MATRIX_VECTORS_MAX];
    for (uint32_t i = 0; i < entry->vector_count; i++) {
        names[i] = entry->vectors[i].name;
        absorb(hash, names[i], strlen(names[i]));
    }
    struct epilogue_spec spec = {.expression = entry->epilogue,
                                 .vector_names = names,
                                 .vector_count = entry->vector_count,
                                 .fastmath = entry->fastmath};
    absorb(hash, &spec.fastmath, sizeof spec.fastmath);
    if (spec.expression) {
        absorb(hash, spec.expression, strlen(spec.expression));
        return epilogue_create(&spec, epilogue, error);
    }
    char *ir = NULL;
    bool ok = file_read_all(ir_fd, EPILOGUE_IR_BYTES_MAX, &ir, &spec.ir_bytes, error);
    if (ok) {
        spec.ir = ir;
        absorb(hash, ir, spec.ir_bytes);
        ok = epilogue_create(&spec, epilogue, error);
    }
    free(ir);
    return ok || error_prefix(error, "%s: ", entry->epilogue_ir);
}

static void log_warnings(const struct matrix_entry *entry, const struct error *log) {
    if (log->message[0] != '\0')
        log_line(LEVEL_WARNING, "matrix \"%s\": compiling its epilogue: %s", entry->name, log->message);
}

/* Whatever the compiler calls it, a start that fails here is not cured by a restart. */
static bool link_epilogue(struct recipe *recipe, const struct backend_info *backend, struct error *error) {
    if (!backend->kernel_ir)
        return epilogue_runs_on_cpu(recipe->epilogue) ||
               error_set(error, STATUS_BAD_REQUEST,
                         "epilogue_ir needs the cuda backend; for the %s backend, write \"epilogue\" as an "
                         "expression",
                         backend->name);
    if (!epilogue_link(recipe->epilogue, backend->kernel_ir, backend->kernel_ir_bytes, backend->link_target,
                       &recipe->linked_kernels, &recipe->linked_kernels_bytes, error)) {
        error->status = STATUS_BAD_REQUEST;
        return false;
    }
    log_warnings(&recipe->entry, error);
    return true;
}

bool recipe_prepare(struct recipe *recipe, const struct source *source, const struct backend_info *backend,
                    struct worker *worker, struct error *error) {
    const struct matrix_entry *entry = &recipe->entry;
    absorb(&recipe->hash, &entry->normalize, sizeof entry->normalize);
    if (!entry->epilogue && !entry->epilogue_ir)
        return true;

    int ir_fd = -1;
    uint64_t ir_bytes = 0;
    if (entry->epilogue_ir &&
        !stamps_open(&recipe->stamps, worker, entry->epilogue_ir, &ir_fd, &ir_bytes, error))
        return error_prefix(error, "%s: ", entry->epilogue_ir);
    if (!make_epilogue(entry, ir_fd, &recipe->epilogue, &recipe->hash, error) ||
        !vectors_read(entry, source, &recipe->stamps, worker, &recipe->vectors, error))
        return false;
    recipe->vector_length = source->n;
    absorb(&recipe->hash, recipe->vectors, (size_t)source->n * entry->vector_count * sizeof(float));
    return link_epilogue(recipe, backend, error);
}

static void free_inputs(struct recipe *recipe) {
    free(recipe->vectors);
    free(recipe->linked_kernels);
    recipe->vectors = NULL;
    recipe->linked_kernels = NULL;
}

void recipe_trim(struct recipe *recipe) {
    if (!recipe->entry.writable)
        free_inputs(recipe);
}

void recipe_release(struct recipe *recipe) {
    if (--recipe->references > 0)
        return;
    free_inputs(recipe);
    if (recipe->epilogue)
        epilogue_free(recipe->epilogue);
    stamps_free(&recipe->stamps);
    matrix_entry_free(&recipe->entry);
    free(recipe);
}

static bool emit(const struct matrix_entry *entry, enum epilogue_form form, FILE *out, struct error *error) {
    if (!entry->epilogue && !entry->epilogue_ir)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it has no \"epilogue\" or \"epilogue_ir\", so there is nothing to compile");
    int ir_fd = -1;
    if (entry->epilogue_ir && !file_open(entry->epilogue_ir, &ir_fd, error))
        return error_prefix(error, "%s: ", entry->epilogue_ir);
    struct epilogue *epilogue = NULL;
    uint64_t hash = 0;
    bool ok = make_epilogue(entry, ir_fd, &epilogue, &hash, error);
    if (ir_fd >= 0)
        (void)close(ir_fd);
    if (!ok)
        return false;
    char *text = NULL;
    ok = epilogue_emit(epilogue, form, NULL, &text, error);
    if (ok) {
        log_warnings(entry, error);
        ok = (fputs(text, out) >= 0 && fflush(out) == 0) ||
             error_set(error, STATUS_BAD_REQUEST, "cannot write the result: %m");
        free(text);
    }
    epilogue_free(epilogue);
    return ok;
}

bool loader_emit(const struct config *config, const struct flags *flags, FILE *out, struct error *error) {
    const struct matrix_entry *entry = config_require_matrix(config, flags->emit_matrix, error);
    return entry && (emit(entry, flags->emit_ptx ? EPILOGUE_FORM_PTX : EPILOGUE_FORM_IR, out, error) ||
                     error_prefix(error, "matrix \"%s\": ", entry->name));
}

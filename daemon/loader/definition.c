#include "daemon/loader/definition.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/support/file.h"
#include "daemon/support/log.h"

/* Each part is hashed by itself, with its length, so that no two lists of parts run together. */
static void add_to_hash(uint64_t *hash, const void *bytes, size_t size) {
    *hash = XXH3_64bits_withSeed(bytes, size, *hash);
}

bool definition_create(const struct matrix_entry *entry, struct definition **definition,
                       struct error *error) {
    *definition = calloc(1, sizeof **definition);
    if (!*definition)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    (*definition)->references = 1;
    if (matrix_entry_copy(entry, &(*definition)->entry, error))
        return true;
    free(*definition);
    *definition = NULL;
    return false;
}

/* `ir_fd` is the entry's open `epilogue_ir`, or -1 for an expression. */
static bool make_epilogue(const struct matrix_entry *entry, int ir_fd, struct epilogue **epilogue,
                          uint64_t *hash, struct error *error) {
    const char *names[MATRIX_VECTORS_MAX];
    for (uint32_t i = 0; i < entry->vector_count; i++) {
        names[i] = entry->vectors[i].name;
        add_to_hash(hash, names[i], strlen(names[i]));
    }
    struct epilogue_spec spec = {.expression = entry->epilogue,
                                 .vector_names = names,
                                 .vector_count = entry->vector_count,
                                 .fastmath = entry->fastmath};
    add_to_hash(hash, &spec.fastmath, sizeof spec.fastmath);
    if (spec.expression) {
        add_to_hash(hash, spec.expression, strlen(spec.expression));
        return epilogue_create(&spec, epilogue, error);
    }
    char *ir = NULL;
    bool ok = file_read_all(ir_fd, EPILOGUE_IR_BYTES_MAX, &ir, &spec.ir_bytes, error);
    if (ok) {
        spec.ir = ir;
        add_to_hash(hash, ir, spec.ir_bytes);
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
static bool link_epilogue(struct definition *definition, const struct backend_info *backend,
                          struct error *error) {
    if (!backend->kernel_ir)
        return epilogue_runs_on_cpu(definition->epilogue) ||
               error_set(error, STATUS_BAD_REQUEST,
                         "epilogue_ir needs the cuda backend; for the %s backend, write \"epilogue\" as an "
                         "expression",
                         backend->name);
    static pthread_mutex_t compiler_mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&compiler_mutex);
    bool linked = epilogue_link(definition->epilogue, backend->kernel_ir, backend->kernel_ir_bytes,
                                backend->link_target, &definition->linked_kernels,
                                &definition->linked_kernels_bytes, error);
    pthread_mutex_unlock(&compiler_mutex);
    if (!linked) {
        error->status = STATUS_BAD_REQUEST;
        return false;
    }
    log_warnings(&definition->entry, error);
    return true;
}

bool definition_compile(struct definition *definition, const struct backend_info *backend,
                        struct progress *progress, struct error *error) {
    const struct matrix_entry *entry = &definition->entry;
    add_to_hash(&definition->hash, &entry->normalize, sizeof entry->normalize);
    if (!entry->epilogue && !entry->epilogue_ir)
        return true;

    int ir_fd = -1;
    uint64_t ir_bytes = 0;
    if (entry->epilogue_ir &&
        !input_files_open(&definition->files, progress, entry->epilogue_ir, &ir_fd, &ir_bytes, error))
        return error_prefix(error, "%s: ", entry->epilogue_ir);
    return make_epilogue(entry, ir_fd, &definition->epilogue, &definition->hash, error) &&
           link_epilogue(definition, backend, error);
}

void definition_release(struct definition *definition) {
    if (atomic_fetch_sub(&definition->references, 1) > 1)
        return;
    free(definition->linked_kernels);
    if (definition->epilogue)
        epilogue_free(definition->epilogue);
    input_files_free(&definition->files);
    matrix_entry_free(&definition->entry);
    free(definition);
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

#include "daemon/epilogue/epilogue.h"

#include <pthread.h>
#include <stdlib.h>

#include "daemon/epilogue/evaluate.h"
#include "daemon/epilogue/ir_passes.h"
#include "daemon/epilogue/ir_write.h"
#include "daemon/epilogue/link_cache.h"
#include "daemon/epilogue/parse.h"
#include "proto/product.h"

struct epilogue {
    struct program *program; /* NULL for raw IR */
    enum evaluate_isa isa;
    char *ir; /* as libNVVM gets it */
};

/* Guards the libraries and the cache. */
static pthread_mutex_t compiler_lock = PTHREAD_MUTEX_INITIALIZER;

static bool take_expression(struct epilogue *epilogue, const struct epilogue_spec *spec,
                            struct error *error) {
    epilogue->program = calloc(1, sizeof *epilogue->program);
    if (!epilogue->program)
        return epilogue_out_of_memory(error);
    if (!parse_expression(spec, epilogue->program, error))
        return false;
    epilogue->isa = evaluate_widest_isa();
    struct builder ir = {0};
    ir_write_program(&ir, epilogue->program);
    return builder_finish(&ir, &epilogue->ir, error);
}

static bool run_pass(struct epilogue *epilogue, ir_pass_fn *pass, struct span module, struct error *error) {
    struct builder out = {0};
    char *rewritten = NULL;
    if (!pass(module, &out, error)) {
        free(out.string);
        return false;
    }
    if (!builder_finish(&out, &rewritten, error))
        return false;
    free(epilogue->ir);
    epilogue->ir = rewritten;
    return true;
}

static bool take_ir(struct epilogue *epilogue, const struct epilogue_spec *spec, struct error *error) {
    return run_pass(epilogue, ir_check, (struct span){spec->ir, spec->ir_bytes}, error) &&
           run_pass(epilogue, ir_downgrade, span_of(epilogue->ir), error) &&
           run_pass(epilogue, ir_supply_intrinsics, span_of(epilogue->ir), error) &&
           run_pass(epilogue, ir_type_pointers, span_of(epilogue->ir), error);
}

bool epilogue_create(const struct epilogue_spec *spec, struct epilogue **epilogue, struct error *error) {
    if (!spec->expression == !spec->ir)
        return error_set(error, STATUS_BAD_REQUEST, "give exactly one of epilogue and epilogue_ir");
    if (spec->vector_count > MATRIX_VECTORS_MAX)
        return error_set(error, STATUS_BAD_REQUEST, "an epilogue may have %d vectors, got %u",
                         MATRIX_VECTORS_MAX, spec->vector_count);
    struct epilogue *made = calloc(1, sizeof *made);
    if (!made)
        return epilogue_out_of_memory(error);
    bool taken = spec->expression ? take_expression(made, spec, error) : take_ir(made, spec, error);
    if (!taken || (spec->fastmath && !run_pass(made, ir_relax, span_of(made->ir), error))) {
        epilogue_free(made);
        return false;
    }
    *epilogue = made;
    return true;
}

void epilogue_free(struct epilogue *epilogue) {
    if (!epilogue)
        return;
    free(epilogue->program);
    free(epilogue->ir);
    free(epilogue);
}

bool epilogue_runs_on_cpu(const struct epilogue *epilogue) {
    return epilogue->program != NULL;
}

bool epilogue_check_columns(const struct epilogue *epilogue, uint32_t columns, struct error *error) {
    enum { EXACT_COLUMNS = (1 << 24) + 1 };
    const struct program *program = epilogue->program;
    for (uint32_t i = 0; program && columns > EXACT_COLUMNS && i < program->step_count; i++) {
        if (program->steps[i].operation == OP_COLUMN)
            return error_set(
                error, STATUS_BAD_REQUEST,
                "the epilogue uses n, a float that is exact up to 16777216, and the matrix has N=%u; "
                "use a vector or epilogue_ir in its place, or split the matrix",
                columns);
    }
    return true;
}

void epilogue_evaluate(const struct epilogue *epilogue, const float *vectors, uint32_t first_column,
                       uint32_t count, float *x) {
    evaluate_program(epilogue->program, epilogue->isa,
                     (struct evaluate_range){vectors, first_column, count, x});
}

static bool compile_and_link(const char *ir, struct span kernels, const char *target, struct binary *cubin,
                             struct error *log) {
    struct link_key key = link_cache_key(ir, kernels, target);
    if (link_cache_find(&key, cubin, log))
        return true;

    const void *toolkit = NULL;
    struct binary compiled = {0};
    bool linked = jitlink_open(&toolkit, log) && nvvm_open(toolkit, log) &&
                  nvvm_compile(ir, target, NVVM_LTO_IR, &compiled, log) &&
                  jitlink_link(kernels, (struct span){compiled.data, compiled.bytes}, target, cubin, log);
    free(compiled.data);
    if (linked)
        link_cache_add(&key, *cubin, log);
    return linked;
}

bool epilogue_link(const struct epilogue *epilogue, const void *kernel_ir, size_t kernel_ir_bytes,
                   const char *target, void **cubin, size_t *cubin_bytes, struct error *log) {
    struct binary result = {0};
    *log = (struct error){STATUS_OK, ""};
    pthread_mutex_lock(&compiler_lock);
    bool linked =
        compile_and_link(epilogue->ir, (struct span){kernel_ir, kernel_ir_bytes}, target, &result, log);
    pthread_mutex_unlock(&compiler_lock);
    *cubin = result.data;
    *cubin_bytes = result.bytes;
    return linked;
}

bool epilogue_emit(const struct epilogue *epilogue, enum epilogue_form form, const char *target, char **text,
                   struct error *log) {
    *log = (struct error){STATUS_OK, ""};
    if (form == EPILOGUE_FORM_IR) {
        *text = strdup(epilogue->ir);
        return *text != NULL || epilogue_out_of_memory(log);
    }
    struct binary ptx = {0};
    pthread_mutex_lock(&compiler_lock);
    bool compiled =
        nvvm_open(NULL, log) && nvvm_compile(epilogue->ir, target ? target : "sm_80", NVVM_PTX, &ptx, log);
    pthread_mutex_unlock(&compiler_lock);
    *text = ptx.data;
    return compiled;
}

void epilogue_versions(struct epilogue_versions *versions) {
    *versions = (struct epilogue_versions){0};
    nvvm_versions(versions);
    jitlink_versions(versions);
}

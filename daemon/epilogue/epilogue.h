/* A matrix's epilogue: an expression, or a file of NVVM IR, applied to each fp32 accumulator.
 * An epilogue never changes once made, so any thread may read it. Its maker frees it.
 *
 * On the GPU it becomes `float matmuld_epilogue(float x, int n, const float *v)`, where `v[i]` is the value
 * of the matrix's i-th vector at column `n`. */
#ifndef DAEMON_EPILOGUE_EPILOGUE_H
#define DAEMON_EPILOGUE_EPILOGUE_H

#include <stddef.h>
#include <stdint.h>

#include "proto/status.h"

enum {
    EPILOGUE_EXPRESSION_BYTES_MAX = 16384,
    EPILOGUE_IR_BYTES_MAX = 4 << 20,
};

struct epilogue;

struct epilogue_spec {
    const char *expression; /* one of `expression` and `ir` */
    const char *ir;
    size_t ir_bytes;
    const char *const *vector_names;
    uint32_t vector_count;
    bool fastmath;
};

/* Copies what it needs of `spec`, and opens no CUDA library. The message for a bad expression has three
 * lines: the mistake with its column, the expression, and a caret. */
MUST_CHECK bool epilogue_create(const struct epilogue_spec *spec, struct epilogue **epilogue,
                                struct error *error);
void epilogue_free(struct epilogue *epilogue);

/* False for raw IR, which only a GPU runs. */
bool epilogue_runs_on_cpu(const struct epilogue *epilogue);

/* Refuses an expression that uses `n` on more columns than a float can tell apart. */
MUST_CHECK bool epilogue_check_columns(const struct epilogue *epilogue, uint32_t columns,
                                       struct error *error);

/* Replaces `x[0..count)`, one row's values from `first_column` on. `vectors` is the whole n × vector_count
 * table. A value's bits do not depend on `first_column` or `count`. */
void epilogue_evaluate(const struct epilogue *epilogue, const float *vectors, uint32_t first_column,
                       uint32_t count, float *x);

/* Compiles the epilogue and inlines it into `kernel_ir`, giving a cubin for `target` that the caller frees.
 * On success `log->message` holds the compiler's warnings, or is empty. Slow: loader thread. */
MUST_CHECK bool epilogue_link(const struct epilogue *epilogue, const void *kernel_ir, size_t kernel_ir_bytes,
                              const char *target, void **cubin, size_t *cubin_bytes, struct error *log);

enum epilogue_form { EPILOGUE_FORM_IR, EPILOGUE_FORM_PTX };

/* What the epilogue alone compiles to, as text that the caller frees. Needs no GPU, and for IR no library.
 * `target` ("sm_90a") may be NULL for sm_80. `log` is as for epilogue_link. */
MUST_CHECK bool epilogue_emit(const struct epilogue *epilogue, enum epilogue_form form, const char *target,
                              char **text, struct error *log);

/* Each is "MAJOR.MINOR", or empty until an epilogue has needed that library. */
struct epilogue_versions {
    char nvvm[24];
    char nvvm_ir[24];
    char nvjitlink[24];
};

/* Any thread; opens nothing and never waits. */
void epilogue_versions(struct epilogue_versions *versions);

#endif

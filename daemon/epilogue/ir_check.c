#include "daemon/epilogue/epilogue.h"
#include "daemon/epilogue/ir_passes.h"
#include "daemon/epilogue/ir_words.h"
#include "daemon/epilogue/ir_write.h"

#define SIGNATURE "float " IR_FUNCTION "(float %%x, i32 %%n, float* %%v)"
#define SHOWN(span) (int)((span).bytes < 300 ? (span).bytes : 300), (span).start

static bool mentions(struct span text, const char *string) {
    return memmem(text.start, text.bytes, string, strlen(string)) != NULL;
}

static bool check_is_text(struct span module, struct error *error) {
    const char *problem = NULL;
    if (span_begins(module, "BC\xc0\xde") || span_begins(module, "\xde\xc0\x17\x0b"))
        problem = "LLVM bitcode; compile with -S -emit-llvm, or run llvm-dis on it";
    else if (span_begins(module, "\xff\xfe") || span_begins(module, "\xfe\xff"))
        problem = "UTF-16; save it as UTF-8";
    else if (memchr(module.start, '\0', module.bytes))
        problem = "a binary file; compile with -S -emit-llvm";
    else if (mentions(module, "\n.target sm_"))
        problem = "PTX; add -emit-llvm to clang's flags";
    return !problem ||
           error_set(error, STATUS_BAD_REQUEST, "epilogue_ir must be NVVM IR as text, but is %s", problem);
}

/* Attributes and a name may follow the type. */
static bool has_type(struct span parameter, const char *type, bool pointer) {
    bool opaque = pointer && ir_accept(&parameter, "ptr");
    if (!opaque && !(ir_accept(&parameter, type) && ir_accept(&parameter, "*") == pointer))
        return false;
    return !ir_among(ir_peek(parameter), "* addrspace");
}

/* `rest` follows the function's name. */
static bool has_signature(struct span result, struct span rest) {
    struct span parameters = ir_inside(ir_next_group(&rest));
    return span_is(result, "float") && has_type(ir_next_item(&parameters), "float", false) &&
           has_type(ir_next_item(&parameters), "i32", false) &&
           has_type(ir_next_item(&parameters), "float", true) && ir_peek(parameters).bytes == 0;
}

struct survey {
    bool defined;
    struct span near_miss; /* a function whose name holds the right one */
};

static bool check_definition(struct span line, struct survey *survey, struct error *error) {
    struct span rest = line;
    struct span result = ir_next(&rest);
    bool hidden = false;
    while (ir_peek(rest).bytes > 0 && !span_begins(ir_peek(rest), "@")) {
        result = ir_next(&rest);
        hidden |= ir_among(result, "internal private ptx_kernel");
    }
    struct span name = ir_global_name(ir_next(&rest));
    if (!span_is(name, IR_FUNCTION_NAME)) {
        if (mentions(name, IR_FUNCTION_NAME))
            survey->near_miss = name;
        return true;
    }
    survey->defined = true;
    return (!hidden && has_signature(result, rest)) ||
           error_set(error, STATUS_BAD_REQUEST,
                     "epilogue_ir must define, on one line and not as static or a kernel, " SIGNATURE
                     "; it has: %.*s",
                     SHOWN(line));
}

static bool check_line(struct span line, struct survey *survey, struct error *error) {
    struct span rest = line;
    if (span_is(ir_peek(line), "define"))
        return check_definition(line, survey, error);
    if (!ir_accept(&rest, "target") || !ir_accept(&rest, "triple") || !ir_accept(&rest, "=") ||
        span_begins(ir_peek(rest), "\"nvptx64"))
        return true;
    struct span triple = ir_peek(rest);
    return error_set(error, STATUS_BAD_REQUEST,
                     "epilogue_ir must be for nvptx64-nvidia-cuda, but is for %.*s; compile it with "
                     "--target=nvptx64-nvidia-cuda, or as CUDA with --cuda-device-only",
                     SHOWN(triple));
}

bool ir_check(struct span module, struct builder *out, struct error *error) {
    if (module.bytes > EPILOGUE_IR_BYTES_MAX)
        return error_set(error, STATUS_BAD_REQUEST, "epilogue_ir may have %d bytes, got %zu",
                         EPILOGUE_IR_BYTES_MAX, module.bytes);
    if (!check_is_text(module, error))
        return false;
    if (span_begins(module, "\xef\xbb\xbf"))
        module = (struct span){module.start + 3, module.bytes - 3};
    builder_append(out, module);

    struct survey survey = {0};
    for (struct span line; ir_next_line(&module, &line);) {
        if (!check_line(line, &survey, error))
            return false;
    }
    if (survey.defined)
        return true;
    if (survey.near_miss.bytes > 0)
        return error_set(error, STATUS_BAD_REQUEST,
                         "epilogue_ir must define " SIGNATURE
                         ", but has the mangled name %.*s; use extern \"C\" in C++, or abi=\"c\" in Numba",
                         SHOWN(survey.near_miss));
    return error_set(error, STATUS_BAD_REQUEST,
                     "epilogue_ir must be NVVM IR that defines " SIGNATURE ", but has no such function");
}

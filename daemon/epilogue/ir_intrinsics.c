/* clang writes ordinary C as intrinsics that libNVVM does not have. A module's @llvm.NAME.TYPE becomes
 * @matmuld.NAME.TYPE, defined at the module's end, as is any of these that it declares by libm's name. */
#include <stdio.h>

#include "daemon/epilogue/ir_passes.h"
#include "daemon/epilogue/ir_words.h"

#define CHOICE(predicate) "%if = icmp " predicate " T %a, %b\n  %r = select i1 %if, T %a, T %b"

/* From bit 0: two kinds of NaN; negative infinite, normal, denormal and zero; then the positive, mirrored. */
#define CLASS_TEST                                                                                           \
    "%bits = bitcast T %a to I\n  %minus = icmp slt I %bits, 0\n  %negated = fsub T -0.0, %a\n"              \
    "  %size = select i1 %minus, T %negated, T %a\n  %some = fcmp ogt T %size, 0.0\n"                        \
    "  %normal = fcmp oge T %size, M\n  %huge = fcmp oeq T %size, 0x7FF0000000000000\n"                      \
    "  %rank1 = zext i1 %some to i32\n  %rank2 = select i1 %normal, i32 2, i32 %rank1\n"                     \
    "  %rank = select i1 %huge, i32 3, i32 %rank2\n  %low = lshr i32 32, %rank\n  %high = shl i32 64, "      \
    "%rank\n"                                                                                                \
    "  %number = select i1 %minus, i32 %low, i32 %high\n  %nan = fcmp uno T %a, 0.0\n"                       \
    "  %class = select i1 %nan, i32 2, i32 %number\n  %hit = and i32 %class, %mask\n  %r = icmp ne i32 "     \
    "%hit, 0"

/* T stands for the type, I for the integer of its width and M for its least normal value. Without a body, it
 * is libdevice's function. */
static const struct intrinsic {
    const char *name, *result, *parameters, *body, *libdevice;
} intrinsics[] = {
    {"smax", "T", "T %a, T %b", CHOICE("sgt"), NULL},
    {"smin", "T", "T %a, T %b", CHOICE("slt"), NULL},
    {"umax", "T", "T %a, T %b", CHOICE("ugt"), NULL},
    {"umin", "T", "T %a, T %b", CHOICE("ult"), NULL},
    {"abs", "T", "T %a, i1 %unused", "%b = sub T 0, %a\n  " CHOICE("sgt"), NULL},
    {"usub.sat", "T", "T %a, T %b",
     "%d = sub T %a, %b\n  %if = icmp ugt T %a, %b\n  %r = select i1 %if, T %d, T 0", NULL},
    {"fmuladd", "T", "T %a, T %b, T %c", "%p = fmul T %a, %b\n  %r = fadd T %p, %c", NULL},
    {"is.fpclass", "i1", "T %a, i32 %mask", CLASS_TEST, NULL},
    {"maxnum", "T", "T %a, T %b", NULL, "fmax"},
    {"minnum", "T", "T %a, T %b", NULL, "fmin"},
    {"copysign", "T", "T %a, T %b", NULL, "copysign"},
    {"pow", "T", "T %a, T %b", NULL, "pow"},
    {"fabs", "T", "T %a", NULL, "fabs"},
    {"floor", "T", "T %a", NULL, "floor"},
    {"ceil", "T", "T %a", NULL, "ceil"},
    {"trunc", "T", "T %a", NULL, "trunc"},
    {"round", "T", "T %a", NULL, "round"},
    {"rint", "T", "T %a", NULL, "rint"},
    {"nearbyint", "T", "T %a", NULL, "nearbyint"},
    {"exp", "T", "T %a", NULL, "exp"},
    {"exp2", "T", "T %a", NULL, "exp2"},
    {"log", "T", "T %a", NULL, "log"},
    {"log2", "T", "T %a", NULL, "log2"},
    {"log10", "T", "T %a", NULL, "log10"},
    {"sin", "T", "T %a", NULL, "sin"},
    {"cos", "T", "T %a", NULL, "cos"},
    {"tan", "T", "T %a", NULL, "tan"},
    {"tanh", "T", "T %a", NULL, "tanh"},
    {"sqrt", "T", "T %a", NULL, "sqrt"},
    {"erf", "T", "T %a", NULL, "erf"},
    {"erfc", "T", "T %a", NULL, "erfc"},
    {"expm1", "T", "T %a", NULL, "expm1"},
    {"log1p", "T", "T %a", NULL, "log1p"},
    {"fma", "T", "T %a, T %b, T %c", NULL, "fma"},
};

static const struct type {
    const char *suffix, *name, *libdevice_suffix, *integer, *least_normal;
} types[] = {
    {"f32", "float", "f", "i32", "0x3810000000000000"},
    {"f64", "double", "", "i64", "0x0010000000000000"},
    {"i8", "i8", NULL, "i8", "1"},
    {"i16", "i16", NULL, "i16", "1"},
    {"i32", "i32", NULL, "i32", "1"},
    {"i64", "i64", NULL, "i64", "1"},
};

struct supply {
    struct span module;
    struct builder *out;
    unsigned char used[COUNT_OF(intrinsics)][COUNT_OF(types)]; /* a set of enum spelling */
};

enum spelling { AS_INTRINSIC = 1, AS_LIBM = 2 };

static bool recognise_libm(struct supply *supply, struct span word) {
    struct span name = ir_global_name(word);
    for (size_t i = 0; i < COUNT_OF(intrinsics); i++) {
        const char *stem = intrinsics[i].libdevice;
        for (size_t t = 0; stem && span_begins(name, stem) && types[t].libdevice_suffix; t++) {
            if (span_is((struct span){name.start + strlen(stem), name.bytes - strlen(stem)},
                        types[t].libdevice_suffix)) {
                supply->used[i][t] |= AS_LIBM;
                return true;
            }
        }
    }
    return false;
}

/* Notes the use, if `word` names one of the table's intrinsics. */
static bool recognise(struct supply *supply, struct span word) {
    struct span name = ir_global_name(word);
    if (!span_begins(name, "llvm."))
        return false;
    const char *dot = memrchr(name.start, '.', name.bytes);
    struct span suffix = {dot + 1, name.bytes - (size_t)(dot + 1 - name.start)};
    const char *start = name.start + strlen("llvm.");
    struct span stem = {start, dot > start ? (size_t)(dot - start) : 0};

    for (size_t i = 0; i < COUNT_OF(intrinsics); i++) {
        for (size_t t = 0; t < COUNT_OF(types) && span_is(stem, intrinsics[i].name); t++) {
            if (span_is(suffix, types[t].suffix) && (intrinsics[i].body || types[t].libdevice_suffix)) {
                supply->used[i][t] |= AS_INTRINSIC;
                return true;
            }
        }
    }
    return false;
}

static void copy_line(struct supply *supply, struct span line) {
    struct span rest = line;
    struct span word = ir_next(&rest);
    bool declaration = span_is(word, "declare");
    while (word.bytes > 0 && !recognise(supply, word) && !(declaration && recognise_libm(supply, word)))
        word = ir_next(&rest);
    if (word.bytes == 0) {
        builder_append(supply->out, line);
    } else if (!declaration) {
        struct span name = ir_global_name(word);
        builder_print(supply->out, "%.*s@matmuld%.*s%.*s", (int)(word.start - line.start), line.start,
                      (int)(name.bytes - strlen("llvm")), name.start + strlen("llvm"), SPAN_ARGUMENTS(rest));
    }
}

static void write_typed(struct builder *out, const char *pattern, const struct type *type) {
    for (; *pattern; pattern++) {
        switch (*pattern) {
        case 'T': builder_append(out, span_of(type->name)); break;
        case 'I': builder_append(out, span_of(type->integer)); break;
        case 'M': builder_append(out, span_of(type->least_normal)); break;
        default: builder_append(out, (struct span){pattern, 1});
        }
    }
}

static bool module_names(struct span module, const char *function) {
    for (struct span line; ir_next_line(&module, &line);) {
        if (!ir_among(ir_peek(line), "declare define"))
            continue;
        for (struct span word = ir_next(&line); word.bytes > 0; word = ir_next(&line)) {
            if (span_is(ir_global_name(word), function))
                return true;
        }
    }
    return false;
}

static void define(const struct supply *supply, const struct intrinsic *intrinsic, const struct type *type) {
    struct builder *out = supply->out;
    char callee[32] = "";
    if (!intrinsic->body) {
        (void)snprintf(callee, sizeof callee, "__nv_%s%s", intrinsic->libdevice, type->libdevice_suffix);
        if (!module_names(supply->module, callee)) {
            builder_print(out, "declare %s @%s(", type->name, callee);
            write_typed(out, intrinsic->parameters, type);
            builder_print(out, ")\n");
        }
    }
    const char *result = strcmp(intrinsic->result, "T") == 0 ? type->name : intrinsic->result;
    builder_print(out, "define internal %s @matmuld.%s.%s(", result, intrinsic->name, type->suffix);
    write_typed(out, intrinsic->parameters, type);
    builder_print(out, ") alwaysinline {\n  ");
    if (intrinsic->body) {
        write_typed(out, intrinsic->body, type);
    } else {
        builder_print(out, "%%r = call %s @%s(", type->name, callee);
        write_typed(out, intrinsic->parameters, type);
        builder_print(out, ")");
    }
    builder_print(out, "\n  ret %s %%r\n}\n", result);
}

static void define_for_libm(struct builder *out, const struct intrinsic *intrinsic, const struct type *type) {
    builder_print(out, "define internal %s @%s%s(", type->name, intrinsic->libdevice, type->libdevice_suffix);
    write_typed(out, intrinsic->parameters, type);
    builder_print(out, ") alwaysinline {\n  %%r = call %s @matmuld.%s.%s(", type->name, intrinsic->name,
                  type->suffix);
    write_typed(out, intrinsic->parameters, type);
    builder_print(out, ")\n  ret %s %%r\n}\n", type->name);
}

bool ir_supply_intrinsics(struct span module, struct builder *out, struct error *error) {
    (void)error;
    struct supply supply = {module, .out = out};
    for (struct span line; ir_next_line(&module, &line);) {
        copy_line(&supply, line);
        builder_append(out, span_of("\n"));
    }
    for (size_t i = 0; i < COUNT_OF(intrinsics); i++) {
        for (size_t t = 0; t < COUNT_OF(types); t++) {
            if (supply.used[i][t])
                define(&supply, &intrinsics[i], &types[t]);
            if (supply.used[i][t] & AS_LIBM)
                define_for_libm(out, &intrinsics[i], &types[t]);
        }
    }
    return true;
}

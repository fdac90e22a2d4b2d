#include "daemon/epilogue/ir_write.h"

#include <inttypes.h>
#include <stdio.h>

enum shape { SHAPE_LEAF, SHAPE_ARITHMETIC, SHAPE_CALL, SHAPE_COMPARISON, SHAPE_EXTREME };

static const struct {
    enum shape shape;
    const char *word; /* an opcode, a predicate, or a function of libdevice */
} spellings[OP_COUNT] = {
    [OP_ABS] = {SHAPE_CALL, "__nv_fabsf"},       [OP_FLOOR] = {SHAPE_CALL, "__nv_floorf"},
    [OP_SQRT] = {SHAPE_CALL, "__nv_sqrtf"},      [OP_EXP] = {SHAPE_CALL, "__nv_expf"},
    [OP_LOG] = {SHAPE_CALL, "__nv_logf"},        [OP_TANH] = {SHAPE_CALL, "__nv_tanhf"},
    [OP_ERF] = {SHAPE_CALL, "__nv_erff"},        [OP_ERFC] = {SHAPE_CALL, "__nv_erfcf"},
    [OP_REMAINDER] = {SHAPE_CALL, "__nv_fmodf"}, [OP_ADD] = {SHAPE_ARITHMETIC, "fadd"},
    [OP_SUBTRACT] = {SHAPE_ARITHMETIC, "fsub"},  [OP_MULTIPLY] = {SHAPE_ARITHMETIC, "fmul"},
    [OP_DIVIDE] = {SHAPE_ARITHMETIC, "fdiv"},    [OP_MIN] = {SHAPE_EXTREME, "olt"},
    [OP_MAX] = {SHAPE_EXTREME, "ogt"},           [OP_LESS] = {SHAPE_COMPARISON, "olt"},
    [OP_LESS_EQUAL] = {SHAPE_COMPARISON, "ole"}, [OP_EQUAL] = {SHAPE_COMPARISON, "oeq"},
    [OP_NOT_EQUAL] = {SHAPE_COMPARISON, "une"},
};

struct operand {
    char text[24];
};

static struct operand operand_of(const struct program *program, program_value value) {
    const struct step *step = &program->steps[value];
    struct operand operand = {"%x"};
    if (step->operation == OP_CONSTANT) {
        /* LLVM spells an exact float as the bits of the double that equals it. */
        double wide = step->constant;
        uint64_t bits = 0;
        memcpy(&bits, &wide, sizeof bits);
        (void)snprintf(operand.text, sizeof operand.text, "0x%016" PRIX64, bits);
    } else if (step->operation != OP_X) {
        (void)snprintf(operand.text, sizeof operand.text, "%%t%u", (unsigned)value);
    }
    return operand;
}

static void write_special(struct builder *ir, const struct step *step, const char *to, const char *a,
                          const char *b, const char *c) {
    switch (step->operation) {
    case OP_COLUMN: builder_print(ir, "  %s = sitofp i32 %%n to float\n", to); break;
    case OP_VECTOR:
        builder_print(ir, "  %s.at = getelementptr inbounds float, float* %%v, i32 %d\n", to, step->vector);
        builder_print(ir, "  %s = load float, float* %s.at, align 4\n", to, to);
        break;
    case OP_NEGATE: builder_print(ir, "  %s = fsub float -0.0, %s\n", to, a); break;
    case OP_SELECT:
        builder_print(ir, "  %s.if = fcmp une float %s, 0.0\n", to, a);
        builder_print(ir, "  %s = select i1 %s.if, float %s, float %s\n", to, to, b, c);
        break;
    default: break;
    }
}

static void write_step(struct builder *ir, const struct program *program, program_value value) {
    const struct step *step = &program->steps[value];
    const char *word = spellings[step->operation].word;
    const struct operand names[] = {operand_of(program, value), operand_of(program, step->operands[0]),
                                    operand_of(program, step->operands[1]),
                                    operand_of(program, step->operands[2])};
    const char *to = names[0].text;
    const char *a = names[1].text;
    const char *b = names[2].text;

    switch (spellings[step->operation].shape) {
    case SHAPE_LEAF: write_special(ir, step, to, a, b, names[3].text); break;
    case SHAPE_ARITHMETIC: builder_print(ir, "  %s = %s float %s, %s\n", to, word, a, b); break;
    case SHAPE_CALL:
        if (operation_operands(step->operation) == 1)
            builder_print(ir, "  %s = call float @%s(float %s)\n", to, word, a);
        else
            builder_print(ir, "  %s = call float @%s(float %s, float %s)\n", to, word, a, b);
        break;
    case SHAPE_COMPARISON:
        builder_print(ir, "  %s.if = fcmp %s float %s, %s\n", to, word, a, b);
        builder_print(ir, "  %s = select i1 %s.if, float 1.0, float 0.0\n", to, to);
        break;
    case SHAPE_EXTREME:
        builder_print(ir, "  %s.wins = fcmp %s float %s, %s\n", to, word, a, b);
        builder_print(ir, "  %s.nan = fcmp uno float %s, 0.0\n", to, a);
        builder_print(ir, "  %s.if = or i1 %s.wins, %s.nan\n", to, to, to);
        builder_print(ir, "  %s = select i1 %s.if, float %s, float %s\n", to, to, a, b);
        break;
    }
}

static void write_declarations(struct builder *ir, const struct program *program) {
    bool declared[OP_COUNT] = {false};
    for (uint32_t i = 0; i < program->step_count; i++) {
        enum operation operation = program->steps[i].operation;
        if (spellings[operation].shape == SHAPE_CALL && !declared[operation])
            builder_print(ir, "declare float @%s(%s)\n", spellings[operation].word,
                          operation_operands(operation) == 1 ? "float" : "float, float");
        declared[operation] = true;
    }
}

void ir_write_target(struct builder *ir) {
    builder_print(ir,
                  "target datalayout = \"e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-"
                  "i128:128:128-f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64\" "
                  "target triple = \"nvptx64-nvidia-cuda\"");
}

void ir_write_version(struct builder *ir) {
    builder_print(ir, "!nvvmir.version = !{!0}\n!0 = !{i32 %d, i32 0}\n", IR_VERSION_MAJOR);
}

void ir_write_program(struct builder *ir, const struct program *program) {
    ir_write_target(ir);
    builder_print(ir, "\n\ndefine float %s(float %%x, i32 %%n, float* %%v) alwaysinline {\n", IR_FUNCTION);
    for (uint32_t i = 0; i < program->step_count; i++)
        write_step(ir, program, (program_value)i);
    struct operand result = operand_of(program, (program_value)(program->step_count - 1));
    builder_print(ir, "  ret float %s\n}\n\n", result.text);
    write_declarations(ir, program);
    ir_write_version(ir);
}

#include "daemon/epilogue/ir_passes.h"
#include "daemon/epilogue/ir_words.h"

enum { PRODUCTS_KEPT = 64 };

/* "%result = OPCODE float a, b" */
struct arithmetic {
    struct span result, a, b;
};

struct relaxation {
    struct builder *out;
    struct arithmetic products[PRODUCTS_KEPT]; /* the function's latest */
    size_t product_count;
    unsigned negations;
};

/* Inline PTX, which no optimiser rewrites. The caller writes the operands and calls close_instruction. */
static void open_instruction(struct builder *out, struct span result, const char *opcode, int operands) {
    builder_print(out, "  %.*s = call float asm \"%s.ftz.f32 $0%.*s;\", \"=f%.*s\"(", SPAN_ARGUMENTS(result),
                  opcode, 4 * operands, ", $1, $2, $3", 2 * operands, ",f,f,f");
}

static void close_instruction(struct builder *out) {
    builder_print(out, ") nounwind readnone");
}

static const struct arithmetic *find_product(const struct relaxation *pass, struct span name) {
    for (size_t i = 0; i < pass->product_count && i < PRODUCTS_KEPT; i++) {
        if (span_equal(pass->products[i].result, name))
            return &pass->products[i];
    }
    return NULL;
}

/* Fuses a sum or difference with the product that is one of its operands, if one is. */
static bool fuse(struct relaxation *pass, struct arithmetic sum, bool difference) {
    const struct arithmetic *left = find_product(pass, sum.a);
    const struct arithmetic *product = left ? left : find_product(pass, sum.b);
    if (!product)
        return false;
    const struct span operands[] = {product->a, product->b, left ? sum.b : sum.a};
    size_t negated = COUNT_OF(operands);
    if (difference) {
        negated = left ? 2 : 0;
        builder_print(pass->out, "  %%_.minus%u = fsub float -0.0, %.*s", ++pass->negations,
                      SPAN_ARGUMENTS(operands[negated]));
    }
    open_instruction(pass->out, sum.result, "fma.rn", 3);
    for (size_t i = 0; i < COUNT_OF(operands); i++) {
        builder_print(pass->out, "%sfloat ", i > 0 ? ", " : "");
        if (i == negated)
            builder_print(pass->out, "%%_.minus%u", pass->negations);
        else
            builder_append(pass->out, operands[i]);
    }
    close_instruction(pass->out);
    return true;
}

static bool relax_arithmetic(struct relaxation *pass, struct span result, struct span rest) {
    static const char *const opcodes[][2] = {
        {"fadd", "add.rn"}, {"fsub", "sub.rn"}, {"fmul", "mul.rn"}, {"fdiv", "div.full"}};
    struct span opcode = ir_next(&rest);
    size_t kind = 0;
    while (kind < COUNT_OF(opcodes) && !span_is(opcode, opcodes[kind][0]))
        kind++;
    if (kind == COUNT_OF(opcodes) || !ir_accept(&rest, "float"))
        return false;
    struct arithmetic it = {result, .a = ir_next_item(&rest)};
    it.b = ir_next_item(&rest);

    bool difference = span_is(opcode, "fsub");
    if (difference && span_is(it.a, "-0.0"))
        return false;
    if ((difference || span_is(opcode, "fadd")) && fuse(pass, it, difference))
        return true;
    if (span_is(opcode, "fmul"))
        pass->products[pass->product_count++ % PRODUCTS_KEPT] = it;
    open_instruction(pass->out, result, opcodes[kind][1], 2);
    builder_print(pass->out, "float %.*s, float %.*s", SPAN_ARGUMENTS(it.a), SPAN_ARGUMENTS(it.b));
    close_instruction(pass->out);
    return true;
}

static bool relax_root(struct relaxation *pass, struct span result, struct span rest) {
    ir_accept(&rest, "tail");
    if (!ir_accept(&rest, "call") || !ir_accept(&rest, "float") ||
        !ir_among(ir_global_name(ir_next(&rest)), "__nv_sqrtf llvm.sqrt.f32"))
        return false;
    open_instruction(pass->out, result, "sqrt.approx", 1);
    builder_append(pass->out, ir_inside(ir_next_group(&rest)));
    close_instruction(pass->out);
    return true;
}

static void relax_line(struct relaxation *pass, struct span line) {
    struct span rest = line;
    if (span_is(ir_next(&rest), "define"))
        pass->product_count = 0;
    if (ir_accept(&rest, ":")) {
        builder_append(pass->out, (struct span){line.start, (size_t)(rest.start - line.start)});
        line = rest;
    }
    rest = line;
    struct span result = ir_next_result(&rest);
    if (result.bytes == 0 || !(relax_arithmetic(pass, result, rest) || relax_root(pass, result, rest)))
        builder_append(pass->out, line);
}

bool ir_relax(struct span module, struct builder *out, struct error *error) {
    (void)error;
    struct relaxation pass = {.out = out};
    for (struct span line; ir_next_line(&module, &line);) {
        relax_line(&pass, line);
        builder_append(out, span_of("\n"));
    }
    return true;
}

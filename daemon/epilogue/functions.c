#include "daemon/epilogue/functions.h"

#include <math.h>

static program_value scaled(struct program *program, program_value value, double factor) {
    return program_binary(program, OP_MULTIPLY, value, program_constant(program, (float)factor));
}

static program_value shifted(struct program *program, program_value value, double term) {
    return program_binary(program, OP_ADD, value, program_constant(program, (float)term));
}

/* numerator / (1 + e^exponent), which keeps its relative accuracy in both tails. */
static program_value logistic(struct program *program, program_value numerator, program_value exponent) {
    program_value denominator = shifted(program, program_unary(program, OP_EXP, exponent), 1);
    return program_binary(program, OP_DIVIDE, numerator, denominator);
}

static program_value expand_clamp(struct program *program, const program_value *arguments) {
    program_value raised = program_binary(program, OP_MAX, arguments[0], arguments[1]);
    return program_binary(program, OP_MIN, raised, arguments[2]);
}

static program_value expand_rsqrt(struct program *program, const program_value *x) {
    program_value root = program_unary(program, OP_SQRT, *x);
    return program_binary(program, OP_DIVIDE, program_constant(program, 1), root);
}

static program_value expand_sigmoid(struct program *program, const program_value *x) {
    program_value one = program_constant(program, 1);
    return logistic(program, one, program_unary(program, OP_NEGATE, *x));
}

static program_value expand_relu(struct program *program, const program_value *x) {
    return program_binary(program, OP_MAX, *x, program_constant(program, 0));
}

static program_value expand_silu(struct program *program, const program_value *x) {
    return logistic(program, *x, program_unary(program, OP_NEGATE, *x));
}

/* x/2 · (1 + erf(x/√2)), through erfc so that nothing cancels for negative x. */
static program_value expand_gelu(struct program *program, const program_value *x) {
    program_value tail = program_unary(program, OP_ERFC, scaled(program, *x, -M_SQRT1_2));
    return program_binary(program, OP_MULTIPLY, scaled(program, *x, 0.5), tail);
}

/* x/2 · (1 + tanh u) with u = √(2/π) · (x + 0.044715 x³), which is x / (1 + e^-2u). */
static program_value expand_gelu_tanh(struct program *program, const program_value *x) {
    const double factor = -2 * M_2_SQRTPI * M_SQRT1_2;
    program_value square = program_binary(program, OP_MULTIPLY, *x, *x);
    program_value slope = shifted(program, scaled(program, square, factor * 0.044715), factor);
    return logistic(program, *x, program_binary(program, OP_MULTIPLY, *x, slope));
}

const struct function epilogue_functions[] = {
    {"abs", 1, .operation = OP_ABS},
    {"clamp", 3, .expand = expand_clamp},
    {"erf", 1, .operation = OP_ERF},
    {"exp", 1, .operation = OP_EXP},
    {"floor", 1, .operation = OP_FLOOR},
    {"gelu", 1, .expand = expand_gelu},
    {"gelu_tanh", 1, .expand = expand_gelu_tanh},
    {"log", 1, .operation = OP_LOG},
    {"max", 2, .operation = OP_MAX},
    {"min", 2, .operation = OP_MIN},
    {"relu", 1, .expand = expand_relu},
    {"rsqrt", 1, .expand = expand_rsqrt},
    {"sigmoid", 1, .expand = expand_sigmoid},
    {"silu", 1, .expand = expand_silu},
    {"sqrt", 1, .operation = OP_SQRT},
    {"tanh", 1, .operation = OP_TANH},
    {0},
};

program_value function_apply(const struct function *function, struct program *program,
                             const program_value arguments[FUNCTION_ARGUMENTS_MAX]) {
    if (function->expand)
        return function->expand(program, arguments);
    if (function->arguments == 1)
        return program_unary(program, function->operation, arguments[0]);
    return program_binary(program, function->operation, arguments[0], arguments[1]);
}

/* Recursive descent with C's precedence. After a mistake the token stays TOKEN_END, so every rule returns
 * without checking the ones that it calls. */
#include "daemon/epilogue/parse.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/epilogue/functions.h"
#include "daemon/epilogue/scanner.h"

enum { QUOTED_BYTES_MAX = 64, NAME_LIST_BYTES = 1200 };

struct parser {
    const struct epilogue_spec *spec;
    struct program *program;
    struct token token;
    int depth;
    bool failed;
    struct error *error;
};

enum level { LEVEL_OR, LEVEL_AND, LEVEL_COMPARISON, LEVEL_SUM, LEVEL_PRODUCT, LEVEL_UNARY };

static const struct infix {
    const char *symbol;
    enum level level;
    enum operation operation;
    bool swapped;
} infixes[] = {
    {"||", LEVEL_OR, OP_MAX, false},           {"&&", LEVEL_AND, OP_MIN, false},
    {"<", LEVEL_COMPARISON, OP_LESS, false},   {"<=", LEVEL_COMPARISON, OP_LESS_EQUAL, false},
    {">", LEVEL_COMPARISON, OP_LESS, true},    {">=", LEVEL_COMPARISON, OP_LESS_EQUAL, true},
    {"==", LEVEL_COMPARISON, OP_EQUAL, false}, {"!=", LEVEL_COMPARISON, OP_NOT_EQUAL, false},
    {"+", LEVEL_SUM, OP_ADD, false},           {"-", LEVEL_SUM, OP_SUBTRACT, false},
    {"*", LEVEL_PRODUCT, OP_MULTIPLY, false},  {"/", LEVEL_PRODUCT, OP_DIVIDE, false},
    {"%", LEVEL_PRODUCT, OP_REMAINDER, false},
};

static const struct builtin {
    const char *name;
    struct step step;
} builtins[] = {
    {"x", {.operation = OP_X}},
    {"n", {.operation = OP_COLUMN}},
    {"inf", {.operation = OP_CONSTANT, .constant = INFINITY}},
    {"nan", {.operation = OP_CONSTANT, .constant = NAN}},
};

/* Reports the first mistake only. */
#define MISTAKE(parser, at, ...)                                                                             \
    do {                                                                                                     \
        if (!(parser)->failed)                                                                               \
            scanner_report((parser)->spec->expression, (at).start, (parser)->error, __VA_ARGS__);            \
        (parser)->failed = true;                                                                             \
        (parser)->token = (struct token){TOKEN_END, span_of("")};                                            \
    } while (0)

#define QUOTED(span) (int)((span).bytes < QUOTED_BYTES_MAX ? (span).bytes : QUOTED_BYTES_MAX), (span).start

static void advance(struct parser *parser) {
    parser->token = scanner_next(parser->token.text.start + parser->token.text.bytes);
}

static bool accept(struct parser *parser, const char *symbol) {
    if (!span_is(parser->token.text, symbol))
        return false;
    advance(parser);
    return true;
}

static const char *hint_for(struct span text) {
    if (span_is(text, "^") || span_is(text, "**"))
        return "; write a power as a product, or as exp(b * log(a))";
    if (span_is(text, "["))
        return "; a vector's name already stands for its value at column n";
    if (span_is(text, "="))
        return "; compare with ==";
    return span_is(text, "if") ? "; write CONDITION ? A : B" : "";
}

static void unexpected(struct parser *parser, const char *wanted) {
    struct span text = parser->token.text;
    if (parser->token.kind == TOKEN_END)
        MISTAKE(parser, text, "expected %s, but the expression ends", wanted);
    else
        MISTAKE(parser, text, "expected %s, got \"%.*s\"%s", wanted, QUOTED(text), hint_for(text));
}

static void list_name(char list[NAME_LIST_BYTES], const char *name) {
    size_t used = strlen(list);
    (void)snprintf(list + used, NAME_LIST_BYTES - used, "%s%s", used ? ", " : "", name);
}

static const struct function *find_function(struct span name) {
    for (const struct function *function = epilogue_functions; function->name; function++) {
        if (span_is(name, function->name))
            return function;
    }
    return NULL;
}

static program_value parse_number(struct parser *parser) {
    struct span text = parser->token.text;
    char *end = NULL;
    float value = strtof(text.start, &end);
    if (*end == 'f' || *end == 'F')
        end++;
    if (end != text.start + text.bytes)
        MISTAKE(parser, text, "\"%.*s\" is not a number", QUOTED(text));
    else if (isinf(value))
        MISTAKE(parser, text, "%.*s is too large for fp32; infinity is written inf", QUOTED(text));
    advance(parser);
    return program_constant(parser->program, value);
}

static program_value parse_variable(struct parser *parser, struct span name) {
    for (size_t i = 0; i < COUNT_OF(builtins); i++) {
        if (span_is(name, builtins[i].name))
            return program_append(parser->program, builtins[i].step);
    }
    for (uint32_t i = 0; i < parser->spec->vector_count; i++) {
        if (span_is(name, parser->spec->vector_names[i]))
            return program_append(parser->program,
                                  (struct step){.operation = OP_VECTOR, .vector = (uint8_t)i});
    }
    char known[NAME_LIST_BYTES] = "x, n";
    for (uint32_t i = 0; i < parser->spec->vector_count; i++)
        list_name(known, parser->spec->vector_names[i]);
    if (find_function(name))
        MISTAKE(parser, name, "%.*s is a function; give its arguments in parentheses", QUOTED(name));
    else
        MISTAKE(parser, name, "unknown name \"%.*s\"; there are %s. Declare others under \"vectors\"",
                QUOTED(name), known);
    return 0;
}

static void unknown_function(struct parser *parser, struct span name) {
    char known[NAME_LIST_BYTES] = "";
    for (const struct function *function = epilogue_functions; function->name; function++)
        list_name(known, function->name);
    MISTAKE(parser, name, "unknown function \"%.*s\"; there are %s", QUOTED(name), known);
}

static const struct infix *find_infix(const struct parser *parser, enum level level) {
    for (size_t i = 0; i < COUNT_OF(infixes); i++) {
        if (infixes[i].level == level && span_is(parser->token.text, infixes[i].symbol))
            return &infixes[i];
    }
    return NULL;
}

static program_value compare_with_zero(struct program *program, enum operation how, program_value value) {
    return program_binary(program, how, value, program_constant(program, 0));
}

static program_value apply_infix(struct program *program, const struct infix *infix, program_value left,
                                 program_value right) {
    if (infix->level <= LEVEL_AND) {
        left = compare_with_zero(program, OP_NOT_EQUAL, left);
        right = compare_with_zero(program, OP_NOT_EQUAL, right);
    }
    return program_binary(program, infix->operation, infix->swapped ? right : left,
                          infix->swapped ? left : right);
}

static void descend(struct parser *parser) {
    struct span at = parser->token.text;
    if (parser->depth++ > PARSE_DEPTH_MAX)
        MISTAKE(parser, at, "nested more than %d deep; simplify it, or use epilogue_ir", PARSE_DEPTH_MAX);
}

/* descend() bounds the recursion. */
static program_value parse_choice(struct parser *parser);

static program_value parse_call(struct parser *parser, struct span name) {
    const struct function *function = find_function(name);
    if (!function) {
        unknown_function(parser, name);
        return 0;
    }
    program_value arguments[FUNCTION_ARGUMENTS_MAX] = {0};
    int count = 0;
    if (!span_is(parser->token.text, ")")) {
        do
            arguments[count++ % FUNCTION_ARGUMENTS_MAX] = parse_choice(parser);
        while (accept(parser, ","));
    }
    if (!accept(parser, ")"))
        unexpected(parser, "\",\" or \")\"");
    if (count != function->arguments)
        MISTAKE(parser, name, "%s takes %d argument%s, got %d", function->name, function->arguments,
                function->arguments == 1 ? "" : "s", count);
    return function_apply(function, parser->program, arguments);
}

static program_value parse_operand(struct parser *parser) {
    struct token token = parser->token;
    if (token.kind == TOKEN_NUMBER)
        return parse_number(parser);
    if (token.kind == TOKEN_NAME) {
        advance(parser);
        return accept(parser, "(") ? parse_call(parser, token.text) : parse_variable(parser, token.text);
    }
    if (!accept(parser, "(")) {
        unexpected(parser, "a number, a name or \"(\"");
        return 0;
    }
    program_value value = parse_choice(parser);
    if (!accept(parser, ")"))
        unexpected(parser, "\")\"");
    return value;
}

static program_value parse_unary(struct parser *parser) {
    char sign = parser->token.text.start[0];
    if (!accept(parser, "-") && !accept(parser, "+") && !accept(parser, "!"))
        return parse_operand(parser);
    descend(parser);
    program_value value = parse_unary(parser);
    parser->depth--;
    if (sign == '!')
        return compare_with_zero(parser->program, OP_EQUAL, value);
    return sign == '-' ? program_unary(parser->program, OP_NEGATE, value) : value;
}

static program_value parse_level(struct parser *parser, enum level level) {
    if (level == LEVEL_UNARY)
        return parse_unary(parser);
    program_value left = parse_level(parser, level + 1);
    for (int count = 0;; count++) {
        const struct infix *infix = find_infix(parser, level);
        struct span at = parser->token.text;
        if (!infix)
            return left;
        if (level == LEVEL_COMPARISON && count > 0)
            MISTAKE(parser, at, "comparisons do not chain; write a < b && b < c, or add parentheses");
        advance(parser);
        left = apply_infix(parser->program, infix, left, parse_level(parser, level + 1));
    }
}

static program_value parse_choice(struct parser *parser) {
    descend(parser);
    program_value value = parse_level(parser, LEVEL_OR);
    if (accept(parser, "?")) {
        program_value chosen = parse_choice(parser);
        if (!accept(parser, ":"))
            unexpected(parser, "\":\"");
        value = program_select(parser->program, value, chosen, parse_choice(parser));
    }
    parser->depth--;
    return value;
}

static bool check_vector_name(const char *name, struct error *error) {
    struct token token = scanner_next(name);
    if (token.kind != TOKEN_NAME || !span_is(token.text, name))
        return error_set(error, STATUS_BAD_REQUEST,
                         "an epilogue cannot name the vector \"%s\"; use letters, digits and _, and start "
                         "with a letter",
                         name);
    for (size_t i = 0; i < COUNT_OF(builtins); i++) {
        if (strcmp(name, builtins[i].name) == 0)
            return error_set(error, STATUS_BAD_REQUEST,
                             "\"%s\" has a meaning of its own in an epilogue; rename the vector", name);
    }
    return true;
}

bool parse_expression(const struct epilogue_spec *spec, struct program *program, struct error *error) {
    size_t bytes = strlen(spec->expression);
    if (bytes > EPILOGUE_EXPRESSION_BYTES_MAX)
        return error_set(error, STATUS_BAD_REQUEST,
                         "an epilogue may have %d bytes, got %zu; shorten it, or use epilogue_ir",
                         EPILOGUE_EXPRESSION_BYTES_MAX, bytes);
    for (uint32_t i = 0; i < spec->vector_count; i++) {
        if (!check_vector_name(spec->vector_names[i], error))
            return false;
    }

    struct parser parser = {spec, program, scanner_next(spec->expression), .error = error};
    program->vector_count = spec->vector_count;
    parse_choice(&parser);
    if (parser.token.kind != TOKEN_END)
        unexpected(&parser, "an operator");
    if (parser.failed)
        return false;
    if (program->full || !program_assign_slots(program))
        return error_set(error, STATUS_BAD_REQUEST,
                         "an epilogue may have %d operations and keep %d values at once; simplify it, or use "
                         "epilogue_ir",
                         PROGRAM_STEPS_MAX, PROGRAM_SLOTS_MAX);
    return true;
}

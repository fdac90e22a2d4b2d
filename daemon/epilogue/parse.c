/* Recursive descent with C's precedence. */
#include "daemon/epilogue/parse.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/epilogue/functions.h"

enum { NAME_LIST_BYTES = 1200 };

#define DEPTH_REMEDY "simplify it, or use epilogue_ir"

struct reader {
    const struct epilogue_spec *spec;
    struct program *program;
    struct parser parser;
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

static const char *hint_for(struct span text) {
    if (span_is(text, "^") || span_is(text, "**"))
        return "; write a power as a product, or as exp(b * log(a))";
    if (span_is(text, "["))
        return "; a vector's name already stands for its value at column n";
    return span_is(text, "if") ? "; write CONDITION ? A : B" : "";
}

static void unexpected(struct reader *reader, const char *wanted) {
    parser_unexpected(&reader->parser, wanted, hint_for(reader->parser.token.text));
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

static program_value parse_number(struct reader *reader) {
    struct span text = reader->parser.token.text;
    char *end = NULL;
    float value = strtof(text.start, &end);
    if (*end == 'f' || *end == 'F')
        end++;
    if (end != text.start + text.bytes)
        parser_mistake(&reader->parser, text, "\"%.*s\" is not a number", QUOTED(text));
    else if (isinf(value))
        parser_mistake(&reader->parser, text, "%.*s is too large for fp32; infinity is written inf",
                       QUOTED(text));
    parser_advance(&reader->parser);
    return program_constant(reader->program, value);
}

static program_value parse_variable(struct reader *reader, struct span name) {
    for (size_t i = 0; i < COUNT_OF(builtins); i++) {
        if (span_is(name, builtins[i].name))
            return program_append(reader->program, builtins[i].step);
    }
    for (uint32_t i = 0; i < reader->spec->vector_count; i++) {
        if (span_is(name, reader->spec->vector_names[i]))
            return program_append(reader->program,
                                  (struct step){.operation = OP_VECTOR, .vector = (uint8_t)i});
    }
    char known[NAME_LIST_BYTES] = "x, n";
    for (uint32_t i = 0; i < reader->spec->vector_count; i++)
        list_name(known, reader->spec->vector_names[i]);
    if (find_function(name))
        parser_mistake(&reader->parser, name, "%.*s is a function; give its arguments in parentheses",
                       QUOTED(name));
    else
        parser_mistake(&reader->parser, name,
                       "unknown name \"%.*s\"; there are %s. Declare others under \"vectors\"", QUOTED(name),
                       known);
    return 0;
}

static void unknown_function(struct reader *reader, struct span name) {
    char known[NAME_LIST_BYTES] = "";
    for (const struct function *function = epilogue_functions; function->name; function++)
        list_name(known, function->name);
    parser_mistake(&reader->parser, name, "unknown function \"%.*s\"; there are %s", QUOTED(name), known);
}

static const struct infix *find_infix(const struct reader *reader, enum level level) {
    for (size_t i = 0; i < COUNT_OF(infixes); i++) {
        if (infixes[i].level == level && span_is(reader->parser.token.text, infixes[i].symbol))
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

/* parser_descend() bounds the recursion. */
static program_value parse_choice(struct reader *reader);

static program_value parse_call(struct reader *reader, struct span name) {
    const struct function *function = find_function(name);
    if (!function) {
        unknown_function(reader, name);
        return 0;
    }
    program_value arguments[FUNCTION_ARGUMENTS_MAX] = {0};
    int count = 0;
    if (!span_is(reader->parser.token.text, ")")) {
        do
            arguments[count++ % FUNCTION_ARGUMENTS_MAX] = parse_choice(reader);
        while (parser_accept(&reader->parser, ","));
    }
    if (!parser_accept(&reader->parser, ")"))
        unexpected(reader, "\",\" or \")\"");
    if (count != function->arguments)
        parser_mistake(&reader->parser, name, "%s takes %d argument%s, got %d", function->name,
                       function->arguments, function->arguments == 1 ? "" : "s", count);
    return function_apply(function, reader->program, arguments);
}

static program_value parse_operand(struct reader *reader) {
    struct token token = reader->parser.token;
    if (token.kind == TOKEN_NUMBER)
        return parse_number(reader);
    if (token.kind == TOKEN_NAME) {
        parser_advance(&reader->parser);
        return parser_accept(&reader->parser, "(") ? parse_call(reader, token.text)
                                                   : parse_variable(reader, token.text);
    }
    if (!parser_accept(&reader->parser, "(")) {
        unexpected(reader, "a number, a name or \"(\"");
        return 0;
    }
    program_value value = parse_choice(reader);
    if (!parser_accept(&reader->parser, ")"))
        unexpected(reader, "\")\"");
    return value;
}

static program_value parse_unary(struct reader *reader) {
    char sign = reader->parser.token.text.start[0];
    if (!parser_accept(&reader->parser, "-") && !parser_accept(&reader->parser, "+") &&
        !parser_accept(&reader->parser, "!"))
        return parse_operand(reader);
    parser_descend(&reader->parser, DEPTH_REMEDY);
    program_value value = parse_unary(reader);
    reader->parser.depth--;
    if (sign == '!')
        return compare_with_zero(reader->program, OP_EQUAL, value);
    return sign == '-' ? program_unary(reader->program, OP_NEGATE, value) : value;
}

static program_value parse_level(struct reader *reader, enum level level) {
    if (level == LEVEL_UNARY)
        return parse_unary(reader);
    program_value left = parse_level(reader, level + 1);
    for (int count = 0;; count++) {
        const struct infix *infix = find_infix(reader, level);
        struct span at = reader->parser.token.text;
        if (!infix)
            return left;
        if (level == LEVEL_COMPARISON && count > 0)
            parser_mistake(&reader->parser, at,
                           "comparisons do not chain; write a < b && b < c, or add parentheses");
        parser_advance(&reader->parser);
        left = apply_infix(reader->program, infix, left, parse_level(reader, level + 1));
    }
}

static program_value parse_choice(struct reader *reader) {
    parser_descend(&reader->parser, DEPTH_REMEDY);
    program_value value = parse_level(reader, LEVEL_OR);
    if (parser_accept(&reader->parser, "?")) {
        program_value chosen = parse_choice(reader);
        if (!parser_accept(&reader->parser, ":"))
            unexpected(reader, "\":\"");
        value = program_select(reader->program, value, chosen, parse_choice(reader));
    }
    reader->parser.depth--;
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

    struct reader reader = {spec, program, parser_start("epilogue", spec->expression, error)};
    program->vector_count = spec->vector_count;
    parse_choice(&reader);
    if (reader.parser.token.kind != TOKEN_END)
        unexpected(&reader, "an operator");
    if (reader.parser.failed)
        return false;
    if (program->full || !program_assign_slots(program))
        return error_set(error, STATUS_BAD_REQUEST,
                         "an epilogue may have %d operations and keep %d values at once; simplify it, or use "
                         "epilogue_ir",
                         PROGRAM_STEPS_MAX, PROGRAM_SLOTS_MAX);
    return true;
}

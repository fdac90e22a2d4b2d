/* Recursive descent with SQL's precedence: or, and, not, and then one comparison. */
#include "daemon/table/where.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>

#include "daemon/epilogue/parser.h"

#define DEPTH_REMEDY "simplify it"

struct reader {
    struct parser parser;
    const json_t *params;
    const struct definition *definition;
    struct filter *filter;
    struct error cause; /* of a failure outside the parser */
};

struct column {
    uint16_t number;
    enum attribute_type type;
    struct span name;
};

/* The keys nearest to a value, from below and from above. They are equal if a key stands for just that value.
 */
struct bounds {
    __int128 floor, ceiling;
};

enum { LESS = 1, EQUAL = 2, GREATER = 4 };

static const struct comparison {
    const char *symbol;
    unsigned orders;
} comparisons[] = {{"<", LESS},    {"<=", LESS | EQUAL},    {"==", EQUAL},
                   {">", GREATER}, {">=", GREATER | EQUAL}, {"!=", LESS | GREATER}};

/* Turns a failure that left its error in `cause` into a mistake at `at`. */
static bool check(struct reader *reader, bool ok, struct span at) {
    if (!ok && !reader->parser.failed) {
        parser_mistake(&reader->parser, at, "%s", reader->cause.message);
        reader->parser.error->status = reader->cause.status;
    }
    return ok;
}

static bool is_word(struct span text, const char *word) {
    return text.bytes == strlen(word) && strncasecmp(text.start, word, text.bytes) == 0;
}

static bool accept_word(struct reader *reader, const char *word) {
    if (!is_word(reader->parser.token.text, word))
        return false;
    parser_advance(&reader->parser);
    return true;
}

/* `token` is the opening quote, and grows to the closing one. */
static json_t *read_string(struct reader *reader, struct span *token) {
    struct builder text = {0};
    const char *at = token->start + 1;
    builder_append(&text, span_of(""));
    for (; *at != token->start[0] && *at != '\0'; at++) {
        if (*at == '\\' && (*++at == '\0' || strchr("\\'\"", *at) == NULL)) {
            parser_mistake(
                &reader->parser, (struct span){at - 1, 1},
                "a backslash escapes only a quote or a backslash; pass other text as a @parameter");
            break;
        }
        builder_append(&text, (struct span){at, 1});
    }
    if (*at == '\0')
        parser_mistake(&reader->parser, *token, "the string has no closing quote");
    json_t *json = NULL;
    if (!reader->parser.failed && !text.failed) {
        json = json_stringn_nocheck(text.bytes > 0 ? text.string : "", text.bytes);
        token->bytes = (size_t)(at + 1 - token->start);
    }
    free(text.string);
    return json;
}

static json_t *read_number(struct reader *reader, bool negative) {
    struct span text = reader->parser.token.text;
    char *end = NULL;
    errno = 0;
    unsigned long long whole = strtoull(text.start, &end, 10);
    if (end == text.start + text.bytes && errno == 0 && whole <= (uint64_t)INT64_MAX + negative)
        return json_integer((int64_t)(negative ? -whole : whole));
    double real = strtod(text.start, &end);
    if (end != text.start + text.bytes)
        parser_mistake(&reader->parser, text, "\"%.*s\" is not a number", QUOTED(text));
    return table_float_to_json(negative ? -real : real);
}

static json_t *read_parameter(struct reader *reader) {
    struct token name = reader->parser.token;
    json_t *value = json_object_getn(reader->params, name.text.start, name.text.bytes);
    if (name.kind != TOKEN_NAME)
        parser_unexpected(&reader->parser, "a parameter's name after @", "");
    else if (value == NULL)
        parser_mistake(&reader->parser, name.text, "params has no \"%.*s\"", QUOTED(name.text));
    return json_incref(value);
}

/* A literal or a parameter, which the caller releases; NULL after a mistake. */
static json_t *parse_value(struct reader *reader) {
    struct parser *parser = &reader->parser;
    struct span at = parser->token.text;
    bool negative = parser_accept(parser, "-");
    json_t *value = NULL;
    if (parser->token.kind == TOKEN_NUMBER)
        value = read_number(reader, negative);
    else if (negative)
        parser_unexpected(parser, "a number", "");
    else if (span_is(at, "'") || span_is(at, "\""))
        value = read_string(reader, &parser->token.text);
    else if (is_word(at, "true") || is_word(at, "false"))
        value = json_boolean(is_word(at, "true"));
    else if (parser_accept(parser, "@"))
        value = read_parameter(reader);
    else
        parser_unexpected(parser, "a number, a quoted string or a @parameter",
                          is_word(at, "null") || is_word(at, "none") ? "; write NAME is null" : "");
    parser_advance(parser);
    if (check(reader, value != NULL || table_out_of_memory(&reader->cause), at) && !parser->failed)
        return value;
    json_decref(value);
    return NULL;
}

/* An integer and a float compare by their exact values. */
static struct bounds number_bounds(enum attribute_type type, const json_t *value, double real) {
    __int128 whole = json_integer_value(value);
    if (type == ATTRIBUTE_FLOAT) {
        __int128 key = filter_float_key(real), rounded = json_is_integer(value) ? (__int128)real : whole;
        return (struct bounds){key - (rounded > whole), key + (rounded < whole)};
    }
    if (json_is_integer(value))
        return (struct bounds){whole, whole};
    real = fmax(-0x1p64, fmin(real, 0x1p64));
    return (struct bounds){(__int128)floor(real), (__int128)ceil(real)};
}

static bool find_bounds(struct reader *reader, struct column column, const json_t *value,
                        struct bounds *bounds) {
    int64_t key = json_is_true(value);
    double real = 0;
    if ((column.type == ATTRIBUTE_INT || column.type == ATTRIBUTE_FLOAT) &&
        table_float_from_json(value, &real)) {
        *bounds = number_bounds(column.type, value, real);
        return true;
    }
    if (column.type == ATTRIBUTE_STR && json_is_string(value)) {
        if (!filter_string_key(reader->filter, json_string_value(value), json_string_length(value), &key,
                               &reader->cause))
            return false;
    } else if (column.type != ATTRIBUTE_BOOL || !json_is_boolean(value)) {
        arguments_refuse("the value",
                         attribute_wanted(column.type == ATTRIBUTE_INT ? ATTRIBUTE_FLOAT : column.type),
                         value, &reader->cause);
        return error_prefix(&reader->cause, "for %.*s, ", QUOTED(column.name));
    }
    *bounds = (struct bounds){key, key};
    return true;
}

static bool add_comparison(struct reader *reader, struct column column, unsigned orders, const json_t *value,
                           bool negated) {
    struct bounds bounds = {0};
    if (value == NULL || !find_bounds(reader, column, value, &bounds))
        return false;
    if (orders == (LESS | GREATER)) {
        orders = EQUAL;
        negated = !negated;
    }
    if (orders != EQUAL && (column.type == ATTRIBUTE_STR || column.type == ATTRIBUTE_BOOL))
        return error_set(&reader->cause, STATUS_BAD_REQUEST,
                         "%.*s is no number, and so takes only ==, != and in", QUOTED(column.name));
    __int128 low = orders & EQUAL ? bounds.ceiling : bounds.floor + 1;
    __int128 high = orders & EQUAL ? bounds.floor : bounds.ceiling - 1;
    return filter_add_range(reader->filter, column.number, orders & LESS ? INT64_MIN : low,
                            orders & GREATER ? INT64_MAX : high, negated, &reader->cause);
}

static bool add_member(struct reader *reader, struct column column, const json_t *value) {
    struct bounds bounds = {0};
    if (value == NULL || !find_bounds(reader, column, value, &bounds))
        return false;
    return bounds.floor != bounds.ceiling || bounds.floor != (int64_t)bounds.floor ||
           filter_add_value(reader->filter, (int64_t)bounds.floor, &reader->cause);
}

/* Returns the length of the list. */
static size_t parse_members(struct reader *reader, struct column column) {
    struct parser *parser = &reader->parser;
    struct span at = parser->token.text;
    size_t count = 0;
    if (span_is(at, "@")) {
        json_t *list = parse_value(reader);
        if (list != NULL && !json_is_array(list))
            check(reader, arguments_refuse("the parameter after `in`", "a list", list, &reader->cause), at);
        for (; count < json_array_size(list) && !parser->failed; count++)
            check(reader, add_member(reader, column, json_array_get(list, count)), at);
        json_decref(list);
        return count;
    }
    const char *closing = span_is(at, "[") ? "]" : ")";
    if (!parser_accept(parser, "[") && !parser_accept(parser, "("))
        parser_unexpected(parser, "a list in brackets or a @parameter", "");
    for (; !parser->failed && !parser_accept(parser, closing); count++) {
        at = parser->token.text;
        json_t *value = parse_value(reader);
        check(reader, add_member(reader, column, value), at);
        json_decref(value);
        if (!parser_accept(parser, ",") && !span_is(parser->token.text, closing))
            parser_unexpected(parser, "\",\" or the end of the list", "");
    }
    return count;
}

static void parse_in(struct reader *reader, struct column column, bool negated) {
    uint32_t first_value = reader->filter->program.value_count;
    bool is_empty = parse_members(reader, column) == 0;
    /* Not even NULL is in an empty list. */
    if (check(reader, filter_add_set(reader->filter, column.number, first_value, negated, &reader->cause),
              column.name))
        filter_set_null(reader->filter, is_empty && negated);
}

static void parse_is_null(struct reader *reader, struct column column, bool negated) {
    negated ^= accept_word(reader, "not");
    if (!accept_word(reader, "null"))
        parser_unexpected(&reader->parser, "null", "");
    if (check(reader, filter_add_range(reader->filter, column.number, 1, 0, negated, &reader->cause),
              column.name))
        filter_set_null(reader->filter, !negated);
}

static struct column parse_column(struct reader *reader) {
    struct token token = reader->parser.token;
    struct column column = {FILTER_ID, ATTRIBUTE_INT, token.text};
    if (token.kind != TOKEN_NAME) {
        parser_unexpected(&reader->parser, "an attribute's name", "");
    } else if (!is_word(token.text, "id")) {
        int number = definition_find(reader->definition, token.text.start, token.text.bytes, &reader->cause);
        if (check(reader, number >= 0, token.text))
            column =
                (struct column){(uint16_t)number, reader->definition->attributes[number].type, token.text};
    }
    parser_advance(&reader->parser);
    return column;
}

/* 0 if the token is no comparison. */
static unsigned accept_comparison(struct reader *reader) {
    for (size_t i = 0; i < COUNT_OF(comparisons); i++) {
        if (parser_accept(&reader->parser, comparisons[i].symbol))
            return comparisons[i].orders;
    }
    return 0;
}

static void parse_value_first(struct reader *reader, bool negated) {
    struct span at = reader->parser.token.text;
    json_t *value = parse_value(reader);
    unsigned orders = accept_comparison(reader);
    if (orders == 0)
        parser_unexpected(&reader->parser, "a comparison", "");
    orders = (orders & EQUAL) | (orders & LESS ? GREATER : 0) | (orders & GREATER ? LESS : 0);
    check(reader, add_comparison(reader, parse_column(reader), orders, value, negated), at);
    json_decref(value);
}

static void parse_column_first(struct reader *reader, bool negated) {
    struct column column = parse_column(reader);
    unsigned orders = accept_comparison(reader);
    struct span at = reader->parser.token.text;
    if (orders != 0) {
        json_t *value = parse_value(reader);
        check(reader, add_comparison(reader, column, orders, value, negated), at);
        json_decref(value);
    } else if (accept_word(reader, "is")) {
        parse_is_null(reader, column, negated);
    } else if (is_word(at, "not") || is_word(at, "in")) {
        negated ^= accept_word(reader, "not");
        if (!accept_word(reader, "in"))
            parser_unexpected(&reader->parser, "in", "");
        parse_in(reader, column, negated);
    } else if (column.type == ATTRIBUTE_BOOL) {
        check(reader, add_comparison(reader, column, EQUAL, json_true(), negated), column.name);
    } else {
        parser_unexpected(&reader->parser, "a comparison, `in` or `is null`", "");
    }
}

/* parser_descend() bounds the recursion. */
static void parse_or(struct reader *reader, bool negated);

static void parse_not(struct reader *reader, bool negated) {
    struct parser *parser = &reader->parser;
    parser_descend(parser, DEPTH_REMEDY);
    struct token token = parser->token;
    if (accept_word(reader, "not") || parser_accept(parser, "!")) {
        parse_not(reader, !negated);
    } else if (parser_accept(parser, "(")) {
        parse_or(reader, negated);
        if (!parser_accept(parser, ")"))
            parser_unexpected(parser, "and, or, or \")\"", "");
    } else if (token.kind == TOKEN_END ||
               (token.kind == TOKEN_NAME && !is_word(token.text, "true") && !is_word(token.text, "false"))) {
        parse_column_first(reader, negated);
    } else {
        parse_value_first(reader, negated);
    }
    token = parser->token;
    if (accept_comparison(reader) != 0)
        parser_mistake(parser, token.text, "comparisons do not chain; write a < x and x < b");
    parser->depth--;
}

static void parse_and(struct reader *reader, bool negated) {
    uint32_t first_test = reader->filter->program.test_count;
    parse_not(reader, negated);
    while (accept_word(reader, "and") || parser_accept(&reader->parser, "&&")) {
        filter_join(reader->filter, first_test, !negated);
        parse_not(reader, negated);
    }
}

static void parse_or(struct reader *reader, bool negated) {
    uint32_t first_test = reader->filter->program.test_count;
    parse_and(reader, negated);
    while (accept_word(reader, "or") || parser_accept(&reader->parser, "||")) {
        filter_join(reader->filter, first_test, negated);
        parse_and(reader, negated);
    }
}

bool where_parse(const char *text, const json_t *params, const struct definition *definition,
                 struct filter *filter, struct error *error) {
    if (strlen(text) > WHERE_BYTES_MAX)
        return error_set(error, STATUS_TOO_LARGE, "where may have %d bytes; pass long lists in params",
                         WHERE_BYTES_MAX);
    struct reader reader = {parser_start("where", text, error), params, definition, filter, .cause = {0}};
    parse_or(&reader, false);
    if (reader.parser.token.kind != TOKEN_END)
        parser_unexpected(&reader.parser, "and, or, or the end", "");
    return !reader.parser.failed;
}

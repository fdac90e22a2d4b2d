#include "daemon/epilogue/parser.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

#include "proto/utf8.h"

enum { SHOWN_BEFORE_BYTES = 70, SHOWN_BYTES = 100 };

struct parser parser_start(const char *subject, const char *source, struct error *error) {
    return (struct parser){subject, source, error, .token = scanner_next(source)};
}

void parser_advance(struct parser *parser) {
    parser->token = scanner_next(parser->token.text.start + parser->token.text.bytes);
}

bool parser_accept(struct parser *parser, const char *symbol) {
    if (!span_is(parser->token.text, symbol))
        return false;
    parser_advance(parser);
    return true;
}

static int characters_between(const char *from, const char *to) {
    int count = 0;
    for (; from < to; from++)
        count += !utf8_is_continuation(*from);
    return count;
}

static void report(const struct parser *parser, const char *at, const char *mistake) {
    const char *first = at - parser->source > SHOWN_BEFORE_BYTES ? at - SHOWN_BEFORE_BYTES : parser->source;
    while (first < at && utf8_is_continuation(*first))
        first++;
    size_t bytes = strnlen(first, SHOWN_BYTES);
    while (bytes > 0 && utf8_is_continuation(first[bytes]))
        bytes--;
    char shown[SHOWN_BYTES + 1] = {0};
    for (size_t i = 0; i < bytes; i++)
        shown[i] = (char)(iscntrl((unsigned char)first[i]) ? ' ' : first[i]);

    const char *lead = first == parser->source ? "  " : "  ...";
    error_set(parser->error, STATUS_BAD_REQUEST, "%s, column %d: %s\n%s%s%s\n%*s^", parser->subject,
              characters_between(parser->source, at) + 1, mistake, lead, shown, first[bytes] ? "..." : "",
              (int)strlen(lead) + characters_between(first, at), "");
}

void parser_mistake(struct parser *parser, struct span at, const char *format, ...) {
    char mistake[ERROR_MESSAGE_BYTES - 4 * SHOWN_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(mistake, sizeof mistake, format, arguments);
    va_end(arguments);
    if (!parser->failed)
        report(parser, at.start, mistake);
    parser->failed = true;
    parser->token = (struct token){TOKEN_END, span_of("")};
}

void parser_unexpected(struct parser *parser, const char *wanted, const char *hint) {
    struct span text = parser->token.text;
    if (parser->token.kind == TOKEN_END)
        parser_mistake(parser, text, "expected %s, but the expression ends", wanted);
    else
        parser_mistake(parser, text, "expected %s, got \"%.*s\"%s", wanted, QUOTED(text),
                       span_is(text, "=") ? "; compare with ==" : hint);
}

void parser_descend(struct parser *parser, const char *remedy) {
    if (parser->depth++ > PARSE_DEPTH_MAX)
        parser_mistake(parser, parser->token.text, "nested more than %d deep; %s", PARSE_DEPTH_MAX, remedy);
}

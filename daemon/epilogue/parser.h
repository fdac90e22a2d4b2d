/* What the grammars of epilogues and of tables' filters share: the current token, the bound on nesting, and
 * the report of the first mistake. After a mistake the token stays TOKEN_END, so a rule returns without
 * checking the ones that it calls. Any thread. */
#ifndef DAEMON_EPILOGUE_PARSER_H
#define DAEMON_EPILOGUE_PARSER_H

#include "daemon/epilogue/scanner.h"

enum { PARSE_DEPTH_MAX = 64, QUOTED_BYTES_MAX = 64 };

/* For printf's "%.*s". */
#define QUOTED(span) (int)((span).bytes < QUOTED_BYTES_MAX ? (span).bytes : QUOTED_BYTES_MAX), (span).start

struct parser {
    const char *subject; /* begins a message: "epilogue" */
    const char *source;
    struct error *error;
    struct token token;
    int depth;
    bool failed;
};

struct parser parser_start(const char *subject, const char *source, struct error *error);
void parser_advance(struct parser *parser);
/* Advances if the token is `symbol`. */
bool parser_accept(struct parser *parser, const char *symbol);

/* Sets a three-line message: the mistake with its column, the source around `at`, and a caret. */
PRINTF_LIKE(3) void parser_mistake(struct parser *parser, struct span at, const char *format, ...);
/* The mistake that the token is not what is `wanted`. The message ends with `hint`. */
void parser_unexpected(struct parser *parser, const char *wanted, const char *hint);

/* Counts one more level of nesting, and bounds them. The caller lowers `depth` again. */
void parser_descend(struct parser *parser, const char *remedy);

#endif

/* Cuts an expression into tokens. Any thread. */
#ifndef DAEMON_EPILOGUE_SCANNER_H
#define DAEMON_EPILOGUE_SCANNER_H

#include "daemon/epilogue/builder.h"

enum token_kind { TOKEN_END, TOKEN_NUMBER, TOKEN_NAME, TOKEN_SYMBOL };

struct token {
    enum token_kind kind;
    struct span text;
};

/* The first token at or after `from`. Any character that starts no number or name is a symbol. */
struct token scanner_next(const char *from);

#endif

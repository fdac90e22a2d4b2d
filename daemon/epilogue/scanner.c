#include "daemon/epilogue/scanner.h"

#include <ctype.h>

#include "proto/utf8.h"

static bool is_word_byte(char byte) {
    return isalnum((unsigned char)byte) || byte == '_';
}

/* Takes stray letters and points too, so that "2x" and "1.2.3" are each one bad number. */
static size_t number_bytes(const char *start) {
    size_t i = 1;
    while (is_word_byte(start[i]) || start[i] == '.' ||
           ((start[i] == '+' || start[i] == '-') && tolower((unsigned char)start[i - 1]) == 'e'))
        i++;
    return i;
}

static size_t symbol_bytes(const char *start) {
    static const char *const pairs[] = {"<=", ">=", "==", "!=", "&&", "||", "**"};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        if (strncmp(start, pairs[i], 2) == 0)
            return 2;
    }
    size_t bytes = 1;
    while (!isascii(start[0]) && utf8_is_continuation(start[bytes]))
        bytes++;
    return bytes;
}

struct token scanner_next(const char *from) {
    while (isspace((unsigned char)*from))
        from++;
    if (*from == '\0')
        return (struct token){TOKEN_END, {from, 0}};
    if (isdigit((unsigned char)from[*from == '.']))
        return (struct token){TOKEN_NUMBER, {from, number_bytes(from)}};
    if (!is_word_byte(*from))
        return (struct token){TOKEN_SYMBOL, {from, symbol_bytes(from)}};
    size_t bytes = 1;
    while (is_word_byte(from[bytes]))
        bytes++;
    return (struct token){TOKEN_NAME, {from, bytes}};
}

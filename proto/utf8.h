/* UTF-8, one character at a time. Any thread. */
#ifndef PROTO_UTF8_H
#define PROTO_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { UTF8_BYTES_MAX = 4 };

static inline bool utf8_is_continuation(char byte) {
    return ((unsigned char)byte & 0xc0) == 0x80;
}

/* Reads the first character of a string that ends with a NUL, and returns its length. Returns 0 for a
 * sequence that is cut short or overlong, for a surrogate, and for anything past U+10FFFF. */
size_t utf8_decode(const char *text, uint32_t *code);

/* Returns the length. */
size_t utf8_encode(uint32_t code, char bytes[UTF8_BYTES_MAX]);

/* How far a string is well formed: its whole length, if all of it is. */
size_t utf8_valid_bytes(const char *text);

#endif

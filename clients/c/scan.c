#include "clients/c/scan.h"

#include <string.h>

#include "proto/utf8.h"

static bool is_space(char c) {
    return c == ' ' || c == '\t' || c == '\r' || c == '\n';
}

static const char *skip_space(const char *at, const char *end) {
    while (at != end && is_space(*at))
        at++;
    return at;
}

/* From an opening quote to just past the closing one. */
static const char *skip_string(const char *at, const char *end) {
    for (at++; at != end; at++) {
        if (*at == '"')
            return at + 1;
        if (*at == '\\' && at + 1 != end)
            at++;
    }
    return end;
}

static const char *skip_value(const char *at, const char *end) {
    size_t depth = 0;
    while (at != end) {
        bool closes = *at == '}' || *at == ']';
        if (depth == 0 && (closes || *at == ',' || *at == ':' || is_space(*at)))
            break;
        depth += *at == '{' || *at == '[';
        depth -= closes;
        at = *at == '"' ? skip_string(at, end) : at + 1;
    }
    return at;
}

/* Takes one of two marks and the value after it. */
static struct scan take_after(struct scan *rest, char mark, char other_mark) {
    const char *at = skip_space(rest->at, rest->end);
    if (at == rest->end || (*at != mark && *at != other_mark))
        return (struct scan){0};
    at = skip_space(at + 1, rest->end);
    rest->at = skip_value(at, rest->end);
    return (struct scan){at, rest->at};
}

struct scan scan_next_member(struct scan *object, struct scan *name) {
    *name = take_after(object, '{', ',');
    return scan_found(*name) ? take_after(object, ':', ':') : *name;
}

struct scan scan_member(struct scan object, const char *key) {
    size_t length = strlen(key);
    for (;;) {
        struct scan name, value = scan_next_member(&object, &name);
        if (!scan_found(name) ||
            ((size_t)(name.end - name.at) == length + 2 && memcmp(name.at + 1, key, length) == 0))
            return value;
    }
}

struct scan scan_next(struct scan *array) {
    return take_after(array, '[', ',');
}

bool scan_count(struct scan value, uint64_t *count) {
    *count = 0;
    for (const char *at = value.at; at != value.end; at++) {
        if (*at < '0' || *at > '9' || __builtin_mul_overflow(*count, 10U, count) ||
            __builtin_add_overflow(*count, (unsigned)(*at - '0'), count))
            return false;
    }
    return scan_found(value);
}

/* Takes "\uXXXX". */
static bool take_unit(struct scan *rest, uint32_t *unit) {
    if (rest->end - rest->at < 6 || rest->at[0] != '\\' || rest->at[1] != 'u')
        return false;
    *unit = 0;
    for (int i = 2; i < 6; i++) {
        unsigned char digit = (unsigned char)rest->at[i];
        *unit = *unit << 4 | ((digit + (digit > '9' ? 9U : 0U)) & 0xf);
    }
    rest->at += 6;
    return true;
}

/* Takes one character of a string's inside, and returns its length in `bytes`. */
static size_t take_character(struct scan *rest, char bytes[UTF8_BYTES_MAX]) {
    uint32_t code, low;
    if (take_unit(rest, &code)) {
        if ((code & 0xfc00) == 0xd800 && take_unit(rest, &low))
            code = 0x10000 + ((code & 0x3ff) << 10) + (low & 0x3ff);
        return utf8_encode(code, bytes);
    }
    bytes[0] = *rest->at++;
    if (bytes[0] == '\\' && scan_found(*rest)) {
        static const char letters[] = "bfnrt", meanings[] = "\b\f\n\r\t";
        bytes[0] = *rest->at++;
        const char *letter = strchr(letters, bytes[0]);
        if (letter != NULL)
            bytes[0] = meanings[letter - letters];
        return 1;
    }
    size_t length = 1;
    while (length < UTF8_BYTES_MAX && scan_found(*rest) && utf8_is_continuation(*rest->at))
        bytes[length++] = *rest->at++;
    return length;
}

void scan_text(struct scan value, char *text, size_t capacity) {
    size_t used = 0;
    if (scan_found(value) && value.end - value.at >= 2 && *value.at == '"') {
        struct scan rest = {value.at + 1, value.end - 1};
        while (scan_found(rest)) {
            char bytes[UTF8_BYTES_MAX];
            size_t length = take_character(&rest, bytes);
            if (length >= capacity - used)
                break;
            memcpy(text + used, bytes, length);
            used += length;
        }
    }
    text[used] = '\0';
}

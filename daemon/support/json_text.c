#include "daemon/support/json_text.h"

#include <ctype.h>
#include <iconv.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A JSON text starts with an ASCII character, so its zero bytes tell the encoding where no mark does. */
static const char *wide_encoding(const unsigned char *bytes, size_t size) {
    if (size >= 4 && bytes[0] == 0 && bytes[1] == 0)
        return "UTF-32BE";
    if (size >= 4 && bytes[2] == 0 && bytes[3] == 0)
        return "UTF-32LE";
    if (size >= 2 && (bytes[0] == 0 || (bytes[0] == 0xfe && bytes[1] == 0xff)))
        return "UTF-16BE";
    if (size >= 2 && (bytes[1] == 0 || (bytes[0] == 0xff && bytes[1] == 0xfe)))
        return "UTF-16LE";
    return NULL;
}

/* `text` has room for twice `size`. */
static bool decode(const char *encoding, const void *bytes, size_t size, char *text, size_t *text_bytes,
                   struct error *error) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return error_set(error, STATUS_BAD_REQUEST, "this system cannot read %s; save it as UTF-8", encoding);
    char *in = (char *)bytes;
    char *out = text;
    size_t room = 2 * size;
    size_t result = iconv(converter, &in, &size, &out, &room);
    (void)iconv_close(converter);
    *text_bytes = (size_t)(out - text);
    if (result == (size_t)-1)
        return error_set(error, STATUS_BAD_REQUEST,
                         "it is not text: it starts as %s but does not go on so; save it as UTF-8", encoding);
    return true;
}

static bool starts_with(const char *at, const char *end, const char *prefix) {
    return (size_t)(end - at) >= strlen(prefix) && memcmp(at, prefix, strlen(prefix)) == 0;
}

static const char *skip_spaces(const char *at, const char *end) {
    while (at < end && isspace((unsigned char)*at))
        at++;
    return at;
}

/* The remedy for a common mistake that starts at `at`, outside any string. */
static const char *mistake_at(const char *at, const char *end) {
    if (*at == '#' || starts_with(at, end, "//") || starts_with(at, end, "/*"))
        return "JSON has no comments; remove this one";
    const char *next = *at == ',' ? skip_spaces(at + 1, end) : end;
    if (next < end && (*next == '}' || *next == ']'))
        return "JSON allows no trailing comma; remove the comma after the last item";
    if (*at == '\'' || starts_with(at, end, "\u201c") || starts_with(at, end, "\u201d"))
        return "JSON quotes text with straight double quotes (\"); replace these quotes";
    if (starts_with(at, end, "\u00a0"))
        return "this is a no-break space, as pasting from a web page leaves; replace it with a plain one";
    if (starts_with(at, end, "```"))
        return "this is a Markdown fence, pasted with the JSON; remove it";
    if (starts_with(at, end, "True") || starts_with(at, end, "False") || starts_with(at, end, "None"))
        return "JSON spells these true, false and null";
    return NULL;
}

/* jansson names the token that it could not take. Where the cause is a common one, name that instead. */
static bool explain(const char *text, const char *end, const json_error_t *problem, struct error *error) {
    bool in_string = false;
    int line = 1;
    for (const char *at = text; at < end && at - text <= problem->position; at++) {
        const char *remedy = in_string ? NULL : mistake_at(at, end);
        if (remedy)
            return error_set(error, STATUS_BAD_REQUEST, "line %d: %s", line, remedy);
        line += *at == '\n';
        if (in_string && *at == '\\' && at + 1 < end)
            at++;
        else if (*at == '"')
            in_string = !in_string;
    }
    if (json_error_code(problem) == json_error_null_character ||
        json_error_code(problem) == json_error_null_byte_in_key)
        return error_set(error, STATUS_BAD_REQUEST, "line %d: text may not hold a NUL (\\u0000); remove it",
                         problem->line);
    const char *remedy = "";
    if (json_error_code(problem) == json_error_invalid_utf8)
        remedy = "; save the file as UTF-8";
    else if (json_error_code(problem) == json_error_duplicate_key)
        remedy = "; keep one of the two";
    else if (strstr(problem->text, "invalid escape"))
        remedy = "; write a backslash as \\\\, and paths with /";
    return error_set(error, STATUS_BAD_REQUEST, "line %d, column %d: not valid JSON: %s%s", problem->line,
                     problem->column, problem->text, remedy);
}

static bool parse_utf8(const char *text, size_t size, json_t **object, struct error *error) {
    const char *end = text + size;
    while (starts_with(text, end, "\ufeff"))
        text += strlen("\ufeff");
    if (skip_spaces(text, end) == end)
        return error_set(error, STATUS_BAD_REQUEST, "it is empty, and must hold a JSON object");
    if (memchr(text, '\0', (size_t)(end - text)))
        return error_set(error, STATUS_BAD_REQUEST,
                         "it holds binary data (a NUL byte), and must be JSON text");

    json_error_t problem;
    json_t *value =
        json_loadb(text, (size_t)(end - text), JSON_REJECT_DUPLICATES | JSON_DECODE_ANY, &problem);
    if (!value)
        return explain(text, end, &problem, error);
    if (!json_is_object(value)) {
        error_set(error, STATUS_BAD_REQUEST, "it holds %s, and must hold a JSON object",
                  json_text_kind(value));
        json_decref(value);
        return false;
    }
    *object = value;
    return true;
}

bool json_text_parse(const void *bytes, size_t size, json_t **object, struct error *error) {
    *object = NULL;
    const char *encoding = wide_encoding(bytes, size);
    if (!encoding)
        return parse_utf8(bytes, size, object, error);
    char *text = malloc(2 * size);
    if (!text)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    size_t text_bytes = 0;
    bool ok = decode(encoding, bytes, size, text, &text_bytes, error) &&
              parse_utf8(text, text_bytes, object, error);
    free(text);
    return ok;
}

const char *json_text_kind(const json_t *value) {
    switch (json_typeof(value)) {
    case JSON_OBJECT: return "an object";
    case JSON_ARRAY: return "a list";
    case JSON_STRING: return "text";
    case JSON_TRUE: return "true";
    case JSON_FALSE: return "false";
    case JSON_NULL: return "null";
    default: return "a number";
    }
}

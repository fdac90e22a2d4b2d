#include "daemon/front/json/text.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/product.h"
#include "proto/utf8.h"

void text_init(struct text *text) {
    text->data = text->short_data;
    text->bytes = 0;
    text->capacity = sizeof text->short_data;
    text->incomplete = false;
}

size_t text_heap_bytes(const struct text *text) {
    return text->data == text->short_data ? 0 : text->capacity;
}

void text_free(struct text *text) {
    if (text_heap_bytes(text) != 0)
        free(text->data);
    text_init(text);
}

bool text_resize(struct text *text, size_t capacity) {
    bool is_short = text_heap_bytes(text) == 0;
    if (capacity < text->bytes || (is_short && capacity <= text->capacity))
        return true;
    char *data = realloc(is_short ? NULL : text->data, capacity);
    if (data == NULL)
        return false;
    if (is_short)
        memcpy(data, text->short_data, text->bytes);
    text->data = data;
    text->capacity = capacity;
    return true;
}

static bool make_room(struct text *text, size_t count) {
    if (count > text->capacity - text->bytes && !text_resize(text, 2 * text->bytes + count))
        text->incomplete = true;
    return !text->incomplete;
}

void text_add_bytes(struct text *text, const char *bytes, size_t count) {
    if (count == 0 || !make_room(text, count))
        return;
    memcpy(text->data + text->bytes, bytes, count);
    text->bytes += count;
}

void text_add(struct text *text, const char *json) {
    text_add_bytes(text, json, strlen(json));
}

void text_add_count(struct text *text, uint64_t count) {
    char digits[20];
    size_t first = sizeof digits;
    do
        digits[--first] = (char)('0' + count % 10);
    while ((count /= 10) != 0);
    text_add_bytes(text, digits + first, sizeof digits - first);
}

void text_add_number(struct text *text, double value) {
    if (!isfinite(value)) {
        const char *infinity = value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
        text_add(text, isnan(value) ? "\"NaN\"" : infinity);
        return;
    }
    char digits[TEXT_NUMBER_BYTES];
    text_add_bytes(text, digits, (size_t)snprintf(digits, sizeof digits, "%.17g", value));
    if (strpbrk(digits, ".e") == NULL)
        text_add(text, ".0"); /* or readers would make it an integer, and lose the sign of zero */
}

static int add_dumped(const char *bytes, size_t count, void *text) {
    text_add_bytes(text, bytes, count);
    return 0;
}

void text_add_json(struct text *text, json_t *json) {
    if (json == NULL || json_dump_callback(json, add_dumped, text, JSON_COMPACT | JSON_ENCODE_ANY) != 0)
        text->incomplete = true;
    json_decref(json);
}

static size_t plain_bytes(const char *at) {
    size_t count = 0;
    uint32_t code = 0;
    for (size_t step = 1; step != 0; count += step) {
        unsigned char c = (unsigned char)at[count];
        step = c >= 0x80 ? utf8_decode(at + count, &code) : (size_t)(c >= 0x20 && c != '"' && c != '\\');
    }
    return count;
}

void text_add_string(struct text *text, const char *string) {
    text_add(text, "\"");
    for (;; string++) {
        size_t count = plain_bytes(string);
        text_add_bytes(text, string, count);
        string += count;
        unsigned char c = (unsigned char)*string;
        if (c == '\0')
            break;
        char escape[8];
        if (c == '"' || c == '\\' || c == '\n')
            (void)snprintf(escape, sizeof escape, "\\%c", c == '\n' ? 'n' : c);
        else
            (void)snprintf(escape, sizeof escape, "\\u%04x", c < 0x20 ? c : 0xfffdU);
        text_add(text, escape);
    }
    text_add(text, "\"");
}

static void add_name(struct text *text, const char *name) {
    text_add(text, ",\"");
    text_add(text, name);
    text_add(text, "\":");
}

void text_string_field(struct text *text, const char *name, const char *value) {
    add_name(text, name);
    text_add_string(text, value);
}

void text_count_field(struct text *text, const char *name, uint64_t value) {
    add_name(text, name);
    text_add_count(text, value);
}

void text_shape_field(struct text *text, uint64_t rows, uint64_t columns) {
    text_add(text, ",\"shape\":[");
    text_add_count(text, rows);
    text_add(text, ",");
    text_add_count(text, columns);
    text_add(text, "]");
}

void text_version_field(struct text *text, uint64_t version) {
    char digits[VERSION_DIGITS + 1];
    text_string_field(text, "version", version_format(version, digits));
}

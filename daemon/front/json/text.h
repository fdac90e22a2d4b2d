/* The text of a reply, as it is written. Its owner does not move it. Any one thread. */
#ifndef DAEMON_FRONT_JSON_TEXT_H
#define DAEMON_FRONT_JSON_TEXT_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

enum { TEXT_NUMBER_BYTES = 26 }; /* the longest that text_add_number adds, and a comma */

struct text {
    char *data;
    size_t bytes, capacity;
    bool incomplete;      /* memory ran out, and something was left off */
    char short_data[256]; /* enough for a gemm's reply, which so costs no allocation */
};

void text_init(struct text *text);
void text_free(struct text *text);

/* Sets the capacity, which is never less than what is written. False if memory ran out. */
bool text_resize(struct text *text, size_t capacity);
size_t text_heap_bytes(const struct text *text);

void text_add_bytes(struct text *text, const char *bytes, size_t count);
void text_add(struct text *text, const char *json);
void text_add_count(struct text *text, uint64_t count);

/* Digits that give back exactly `value`; "NaN", "Infinity" or "-Infinity" if it is not finite. */
void text_add_number(struct text *text, double value);
/* Takes over `json`, where NULL means that memory ran out. */
void text_add_json(struct text *text, json_t *json);

/* A quoted JSON string. Each byte that is not valid UTF-8 becomes U+FFFD. */
void text_add_string(struct text *text, const char *string);

/* `,"name":value`, for a name that needs no escaping. */
void text_string_field(struct text *text, const char *name, const char *value);
void text_count_field(struct text *text, const char *name, uint64_t value);
void text_shape_field(struct text *text, uint64_t rows, uint64_t columns);
void text_version_field(struct text *text, uint64_t version);

#endif

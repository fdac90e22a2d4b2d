#include "clients/c/message.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto/dtype.h"
#include "proto/product.h"
#include "proto/utf8.h"

enum { WORD_BYTES = 32 };

static void add_byte(struct message *message, char byte) {
    if (message->bytes < sizeof message->text)
        message->text[message->bytes++] = byte;
}

static void add(struct message *message, const char *text) {
    for (; *text != '\0'; text++)
        add_byte(message, *text);
}

static void add_decimal(struct message *message, uint64_t value) {
    if (value >= 10)
        add_decimal(message, value / 10);
    add_byte(message, (char)('0' + value % 10));
}

static void add_hex(struct message *message, uint64_t value, int digits) {
    while (digits-- > 0)
        add_byte(message, "0123456789abcdef"[value >> 4 * digits & 0xf]);
}

static void add_key(struct message *message, const char *key) {
    add(message, ",\"");
    add(message, key);
    add(message, "\":");
}

void message_begin(struct message *message, const char *op) {
    message->bytes = 0;
    message->long_text = NULL;
    add(message, "{\"op\":\"");
    add(message, op);
    add_byte(message, '"');
}

void message_add_count(struct message *message, const char *key, uint64_t count) {
    add_key(message, key);
    add_decimal(message, count < INT64_MAX ? count : INT64_MAX);
}

void message_add_text(struct message *message, const char *key, const char *text) {
    if (text == NULL)
        return;
    add_key(message, key);
    add_byte(message, '"');
    for (; *text != '\0'; text++) {
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\') {
            add(message, "\\u");
            add_hex(message, (unsigned char)*text, 4);
        } else {
            add_byte(message, *text);
        }
    }
    add_byte(message, '"');
}

void message_add_json(struct message *message, const char *key, const char *json) {
    add_key(message, key);
    add(message, json);
}

void message_add_shape(struct message *message, uint64_t rows, uint64_t columns) {
    add(message, ",\"shape\":[");
    add_decimal(message, rows);
    add_byte(message, ',');
    add_decimal(message, columns);
    add_byte(message, ']');
}

void message_add_range(struct message *message, const char *key, uint64_t region, uint64_t offset,
                       uint64_t size) {
    add_key(message, key);
    add(message, "{\"region\":");
    add_decimal(message, region);
    message_add_count(message, "offset", offset);
    if (size != UINT64_MAX)
        message_add_count(message, "size", size);
    add_byte(message, '}');
}

void message_add_version(struct message *message, uint64_t version) {
    add(message, ",\"version\":\"");
    add_hex(message, version, VERSION_DIGITS);
    add_byte(message, '"');
}

void message_end(struct message *message) {
    add(message, "}\n");
}

mmd_status message_end_with(struct message *message, const char *object) {
    size_t bytes = object != NULL ? strlen(object) : 0;
    if (bytes <= sizeof "{}" - 1) {
        message_end(message);
        return MMD_OK;
    }
    char *line = message->text;
    if (message->bytes + bytes + 1 > sizeof message->text) {
        if ((line = message->long_text = malloc(message->bytes + bytes + 1)) == NULL)
            return FAIL(MMD_NO_RESOURCES, "out of memory for a request of %zu bytes", bytes);
        memcpy(line, message->text, message->bytes);
    }
    *(char *)mempcpy(line + message->bytes, object, bytes) = '\n';
    line[message->bytes] = ',';
    message->bytes += bytes + 1;
    return MMD_OK;
}

mmd_status message_check_text(const char *text, size_t capacity, const char *field) {
    size_t at = text != NULL ? utf8_valid_bytes(text) : 0;
    if (text != NULL && text[at] != '\0')
        return FAIL(MMD_INVALID, "%s must be UTF-8, and is not at byte %zu", field, at);
    if (at >= capacity)
        return FAIL(MMD_INVALID, "%s may have %zu bytes, got %zu", field, capacity - 1, at);
    return MMD_OK;
}

mmd_status message_check_tensor(uint64_t rows, uint64_t columns, uint32_t dtype, size_t *bytes) {
    if (dtype == MMD_DTYPE_DEFAULT || dtype > MMD_F32)
        return FAIL(MMD_INVALID, "dtype must be MMD_F16, MMD_BF16 or MMD_F32, got %u", dtype);
    if (rows > UINT32_MAX || columns > UINT32_MAX || rows * columns > TENSOR_BYTES_MAX / sizeof(float))
        return FAIL(MMD_TOO_LARGE, "no daemon takes a tensor of %" PRIu64 " x %" PRIu64 "; send fewer rows",
                    rows, columns);
    *bytes = rows * columns * dtype_bytes((enum dtype)dtype);
    return MMD_OK;
}

mmd_status message_status(struct scan reply) {
    if (scan_is(scan_member(reply, "ok"), "true"))
        return MMD_OK;
    struct scan error = scan_member(reply, "error");
    char code[WORD_BYTES];
    scan_text(scan_member(error, "code"), code, sizeof code);
    if (code[0] == '\0')
        return MMD_PROTOCOL;
    enum status status;
    if (!status_parse(code, &status) || status == STATUS_OK)
        status = STATUS_COUNT;
    return failure_from_daemon(status, scan_is(scan_member(error, "retry"), "true"));
}

bool message_shape(struct scan shape, uint64_t *rows, uint64_t *columns) {
    return scan_count(scan_next(&shape), rows) && scan_count(scan_next(&shape), columns);
}

bool message_dtype(struct scan value, uint32_t *dtype) {
    char name[WORD_BYTES];
    scan_text(value, name, sizeof name);
    enum dtype parsed = DTYPE_NONE;
    bool known = dtype_parse(name, &parsed);
    *dtype = parsed;
    return known;
}

bool message_version(struct scan value, uint64_t *version) {
    char digits[WORD_BYTES], *end;
    scan_text(value, digits, sizeof digits);
    *version = strtoull(digits, &end, 16);
    return end == digits + VERSION_DIGITS && *end == '\0';
}

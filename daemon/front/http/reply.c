#include "daemon/front/http/reply.h"

#include <microhttpd.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "proto/arithmetic.h"

void reply_add_header(struct reply *reply, const char *name, const char *value) {
    if (reply->header_count == REPLY_HEADERS_MAX)
        return;
    struct reply_header *header = &reply->headers[reply->header_count++];
    header->name = name;
    (void)snprintf(header->value, sizeof header->value, "%s", value);
}

PRINTF_LIKE(3) static void append(char head[REPLY_HEAD_BYTES], size_t *bytes, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int added = vsnprintf(head + *bytes, REPLY_HEAD_BYTES - *bytes, format, arguments);
    va_end(arguments);
    *bytes = least(*bytes + (size_t)added, REPLY_HEAD_BYTES - 1);
}

size_t reply_write_head(const struct reply *reply, const char *connection, char head[REPLY_HEAD_BYTES]) {
    char date[32] = "";
    struct tm now;
    if (gmtime_r(&(time_t){time(NULL)}, &now) != NULL)
        (void)strftime(date, sizeof date, "%a, %d %b %Y %H:%M:%S GMT", &now);
    size_t bytes = 0;
    append(head, &bytes, "HTTP/1.1 %u %s\r\nDate: %s\r\n", reply->code,
           MHD_get_reason_phrase_for(reply->code), date);
    if (connection != NULL)
        append(head, &bytes, "Connection: %s\r\n", connection);
    for (size_t i = 0; i < reply->header_count; i++)
        append(head, &bytes, "%s: %s\r\n", reply->headers[i].name, reply->headers[i].value);
    append(head, &bytes, "Content-Length: %zu\r\n\r\n", reply_body_bytes(reply));
    return bytes;
}

size_t reply_body_bytes(const struct reply *reply) {
    return reply->body.text_bytes + (reply->body.tensor != NULL ? reply->body.tensor->bytes : 0);
}

struct iovec reply_piece(const struct reply *reply, size_t offset) {
    const struct reply_body *body = &reply->body;
    if (offset < body->text_bytes)
        return (struct iovec){body->text + offset, body->text_bytes - offset};
    return tensor_span(body->tensor, offset - body->text_bytes);
}

void reply_read(const struct reply *reply, size_t offset, char *into, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        struct iovec piece = reply_piece(reply, offset + done);
        size_t step = least(piece.iov_len, bytes - done);
        memcpy(into + done, piece.iov_base, step);
        done += step;
    }
}

/* Writes a request's JSON line, and reads the fields that replies have in common. Any thread. */
#ifndef CLIENTS_C_MESSAGE_H
#define CLIENTS_C_MESSAGE_H

#include "clients/c/failure.h"
#include "clients/c/scan.h"

/* Holds any request with every field, and a name and a label that are escaped throughout. */
enum { MESSAGE_BYTES = 2048 };

#define TENSOR_BYTES_MAX ((size_t)1 << 46)

struct message {
    size_t bytes;
    char *long_text; /* in place of `text`, if that is too short; the channel frees it */
    char text[MESSAGE_BYTES];
};

void message_begin(struct message *message, const char *op);
void message_add_count(struct message *message, const char *key, uint64_t count);
/* Adds nothing for NULL. The text must have passed message_check_text. */
void message_add_text(struct message *message, const char *key, const char *text);
/* Adds text that is JSON already. */
void message_add_json(struct message *message, const char *key, const char *json);
void message_add_shape(struct message *message, uint64_t rows, uint64_t columns);
void message_add_range(struct message *message, const char *key, uint64_t region, uint64_t offset,
                       uint64_t size);
void message_add_version(struct message *message, uint64_t version);
void message_end(struct message *message);
/* Ends it with the fields of a JSON object of any length, which may be NULL. It must then be sent. */
MUST_CHECK mmd_status message_end_with(struct message *message, const char *object);

/* Passes NULL, and UTF-8 that fits `capacity` with its NUL. Other bytes would end the connection. */
MUST_CHECK mmd_status message_check_text(const char *text, size_t capacity, const char *field);
/* Checks a shape and an mmd_dtype, and gives the size of such a tensor. */
MUST_CHECK mmd_status message_check_tensor(uint64_t rows, uint64_t columns, uint32_t dtype, size_t *bytes);

/* MMD_OK, or the reply's error code. */
mmd_status message_status(struct scan reply);
/* These take one member's value. */
MUST_CHECK bool message_shape(struct scan shape, uint64_t *rows, uint64_t *columns);
MUST_CHECK bool message_dtype(struct scan value, uint32_t *dtype);
MUST_CHECK bool message_version(struct scan value, uint64_t *version);

#endif

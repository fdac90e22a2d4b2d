/* The protocol's error codes, and an error with its message. Any thread. */
#ifndef PROTO_STATUS_H
#define PROTO_STATUS_H

#include <stdbool.h>

#include "proto/attributes.h"

/* The numbers travel in ring completions, so new codes go at the end. */
enum status {
    STATUS_OK,
    STATUS_BAD_FRAME,
    STATUS_TOO_LARGE,
    STATUS_BAD_REQUEST,
    STATUS_SHAPE_MISMATCH,
    STATUS_DTYPE_MISMATCH,
    STATUS_UNKNOWN_MATRIX,
    STATUS_VERSION_MISMATCH,
    STATUS_FORBIDDEN,
    STATUS_RELOAD_FAILED,
    STATUS_TIMEOUT,
    STATUS_OVERLOADED,
    STATUS_UNAVAILABLE,
    STATUS_DEVICE_FAILED,
    STATUS_STORAGE_FAILED,
    STATUS_COUNT
};

const char *status_name(enum status status);
bool status_worth_retry(enum status status);
MUST_CHECK bool status_parse(const char *name, enum status *status);

enum { ERROR_MESSAGE_BYTES = 2048 };

struct error {
    enum status status;
    char message[ERROR_MESSAGE_BYTES];
};

/* Both return false, so that a failing function can end with `return error_set(...)`.
 * A message that is too long is cut, possibly inside a UTF-8 sequence. */
PRINTF_LIKE(3) bool error_set(struct error *error, enum status status, const char *format, ...);
PRINTF_LIKE(2) bool error_prefix(struct error *error, const char *format, ...);

#endif

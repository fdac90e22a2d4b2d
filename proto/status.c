#include "proto/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    bool retry;
} statuses[STATUS_COUNT] = {
    [STATUS_OK] = {"ok", false},
    [STATUS_BAD_FRAME] = {"bad_frame", false},
    [STATUS_TOO_LARGE] = {"too_large", false},
    [STATUS_BAD_REQUEST] = {"bad_request", false},
    [STATUS_SHAPE_MISMATCH] = {"shape_mismatch", false},
    [STATUS_DTYPE_MISMATCH] = {"dtype_mismatch", false},
    [STATUS_UNKNOWN_MATRIX] = {"unknown_matrix", false},
    [STATUS_VERSION_MISMATCH] = {"version_mismatch", false},
    [STATUS_FORBIDDEN] = {"forbidden", false},
    [STATUS_RELOAD_FAILED] = {"reload_failed", false},
    [STATUS_TIMEOUT] = {"timeout", true},
    [STATUS_OVERLOADED] = {"overloaded", true},
    [STATUS_UNAVAILABLE] = {"unavailable", true},
    [STATUS_DEVICE_FAILED] = {"device_failed", true},
    [STATUS_STORAGE_FAILED] = {"storage_failed", false},
};

const char *status_name(enum status status) {
    return (unsigned)status < STATUS_COUNT ? statuses[status].name : "unknown";
}

bool status_worth_retry(enum status status) {
    return (unsigned)status < STATUS_COUNT && statuses[status].retry;
}

bool status_parse(const char *name, enum status *status) {
    for (int i = 0; i < STATUS_COUNT; i++) {
        if (strcmp(name, statuses[i].name) == 0) {
            *status = (enum status)i;
            return true;
        }
    }
    return false;
}

bool error_set(struct error *error, enum status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error->status = status;
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}

bool error_prefix(struct error *error, const char *format, ...) {
    char cause[ERROR_MESSAGE_BYTES];
    memcpy(cause, error->message, sizeof cause);

    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);

    size_t used = strlen(error->message);
    size_t kept = strnlen(cause, sizeof cause - 1 - used);
    memcpy(error->message + used, cause, kept);
    error->message[used + kept] = '\0';
    return false;
}

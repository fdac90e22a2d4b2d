#include "clients/c/failure.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

#include "proto/product.h"

static_assert((int)MMD_STORAGE_FAILED == STATUS_COUNT - 1, "the daemon's codes keep their numbers");
static_assert((int)MMD_F32 == DTYPE_F32 && (int)MMD_REDUCE_LOGSUMEXP == REDUCE_COUNT - 1, "as do its types");
static_assert(MMD_NAME_BYTES == MATRIX_NAME_MAX + 1 && MMD_LABEL_BYTES == MATRIX_LABEL_MAX + 1, "and limits");

enum { STRUCT_BYTES_MAX = 4096 };

static _Thread_local char formatted[ERROR_MESSAGE_BYTES];
static _Thread_local const char *last_error = "";

static const char *const own_names[] = {
    [MMD_OTHER] = "other",         [MMD_OTHER_RETRY] = "other_retry",
    [MMD_INVALID] = "invalid",     [MMD_NO_RESOURCES] = "no_resources",
    [MMD_NO_DAEMON] = "no_daemon", [MMD_DISCONNECTED] = "disconnected",
    [MMD_PENDING] = "pending",     [MMD_INTERRUPTED] = "interrupted",
    [MMD_BUSY] = "busy",           [MMD_IDLE] = "idle",
    [MMD_FORKED] = "forked",       [MMD_PROTOCOL] = "protocol",
};

const char *mmd_release(void) {
    return MATMULD_RELEASE;
}

const char *mmd_status_name(mmd_status status) {
    if ((unsigned)status < COUNT_OF(own_names) && own_names[status] != NULL)
        return own_names[status];
    return status_name((enum status)status);
}

int mmd_status_retry(mmd_status status) {
    switch (status) {
    case MMD_OTHER_RETRY:
    case MMD_NO_DAEMON:
    case MMD_DISCONNECTED:
    case MMD_PENDING:
    case MMD_INTERRUPTED:
    case MMD_BUSY: return 1;
    default: return status_worth_retry((enum status)status);
    }
}

const char *mmd_last_error(void) {
    return last_error;
}

void failure_describe(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(formatted, sizeof formatted, format, arguments);
    va_end(arguments);
    last_error = formatted;
}

mmd_status failure_constant(mmd_status status, const char *message) {
    last_error = message;
    return status;
}

mmd_status failure_from_daemon(unsigned status, bool retry) {
    if (status < STATUS_COUNT)
        return (mmd_status)status;
    return retry ? MMD_OTHER_RETRY : MMD_OTHER;
}

mmd_status failure_check_struct(const void *given, size_t known_bytes, bool input, const char *name) {
    if (given == NULL)
        return FAIL(MMD_INVALID, "wanted an %s, got NULL", name);
    uint32_t size = *(const uint32_t *)given;
    if (size < known_bytes || size > STRUCT_BYTES_MAX)
        return FAIL(MMD_INVALID, "%s.size must be sizeof(%s), which is %zu; got %u", name, name, known_bytes,
                    size);
    for (size_t i = known_bytes; input && i < size; i++) {
        if (((const char *)given)[i] != 0)
            return FAIL(MMD_INVALID, "%s sets a field that libmatmuld %s does not have; update the library",
                        name, MATMULD_RELEASE);
    }
    return MMD_OK;
}

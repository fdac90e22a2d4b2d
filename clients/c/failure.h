/* The calling thread's last error, and the check of a caller's sized structs. Any thread. */
#ifndef CLIENTS_C_FAILURE_H
#define CLIENTS_C_FAILURE_H

#include "clients/c/matmuld.h"
#include "proto/status.h"

/* Sets mmd_last_error, which the arguments may not point into. */
PRINTF_LIKE(1) void failure_describe(const char *format, ...);

/* For `return FAIL(MMD_INVALID, "...", ...)`. */
#define FAIL(status, ...) (failure_describe(__VA_ARGS__), (status))

/* For the outcomes of polling, which come too often to format. `message` is a literal. */
mmd_status failure_constant(mmd_status status, const char *message);

/* The daemon's status number as ours. */
mmd_status failure_from_daemon(unsigned status, bool retry);

/* Checks a struct that starts with its size. One from a newer header is fine unless it is an input that
 * sets a field unknown here. */
MUST_CHECK mmd_status failure_check_struct(const void *given, size_t known_bytes, bool input,
                                           const char *name);

#endif

/* libNVVM and nvJitLink, each opened when first needed and then kept. One thread at a time, except where
 * noted. Both steps leave their warnings in `log->message`, or their error. */
#ifndef DAEMON_EPILOGUE_COMPILER_H
#define DAEMON_EPILOGUE_COMPILER_H

#include "daemon/epilogue/builder.h"
#include "daemon/epilogue/epilogue.h"

/* Bytes that the holder frees. */
struct binary {
    char *data;
    size_t bytes;
};

/* Both steps run with these, fastmath or not: the kernels' own arithmetic must stay exact, and a compiler
 * that is free to contract would do so differently in each kernel. */
#define COMPILER_EXACT_OPTIONS "-ftz=0", "-fma=0", "-prec-div=1", "-prec-sqrt=1"

enum nvvm_output { NVVM_PTX, NVVM_LTO_IR };

/* `neighbour` is as for toolkit_open. */
MUST_CHECK bool nvvm_open(const void *neighbour, struct error *error);
MUST_CHECK bool nvvm_compile(const char *ir, const char *target, enum nvvm_output output,
                             struct binary *result, struct error *log);

/* Gives an address inside the library. */
MUST_CHECK bool jitlink_open(const void **address, struct error *error);
MUST_CHECK bool jitlink_link(struct span kernels, struct span epilogue, const char *target,
                             struct binary *cubin, struct error *log);

/* Any thread. They leave alone the fields of a library that is not open. */
void nvvm_versions(struct epilogue_versions *versions);
void jitlink_versions(struct epilogue_versions *versions);

/* Adds a library's log, without the blank space at its end, to the message. */
void compiler_add_log(struct error *log, const char *lines);

#endif

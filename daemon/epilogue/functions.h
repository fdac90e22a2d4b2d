/* The functions that an expression may call, each defined by the operations that it stands for. */
#ifndef DAEMON_EPILOGUE_FUNCTIONS_H
#define DAEMON_EPILOGUE_FUNCTIONS_H

#include "daemon/epilogue/program.h"

enum { FUNCTION_ARGUMENTS_MAX = 3 };

struct function {
    const char *name;
    int arguments;
    enum operation operation; /* the whole of the function where `expand` is NULL */
    program_value (*expand)(struct program *, const program_value *arguments);
};

/* Ends with an entry that has no name. */
extern const struct function epilogue_functions[];

program_value function_apply(const struct function *function, struct program *program,
                             const program_value arguments[FUNCTION_ARGUMENTS_MAX]);

#endif

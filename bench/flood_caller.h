/* One of flood's connections, to the socket or over HTTP. Any failure but `overloaded` ends the program. A
 * caller belongs to one thread; they share the target. */
#ifndef BENCH_FLOOD_CALLER_H
#define BENCH_FLOOD_CALLER_H

#include <stdbool.h>
#include <stddef.h>

struct flood_target {
    const char *address; /* a socket's path, or a port */
    const char *request; /* as it travels */
    size_t request_bytes;
    char *result; /* all that follows a good reply's head */
    size_t result_bytes;
};

struct flood_caller {
    const struct flood_target *target;
    int fd;
};

/* Makes one call alone, whose result all others must match. */
void flood_learn_result(struct flood_target *target);

void flood_open(struct flood_caller *caller, const struct flood_target *target);
/* False if it was refused as overloaded. */
bool flood_call(struct flood_caller *caller);

_Noreturn void flood_fail(const char *what);

#endif

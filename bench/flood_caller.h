/* One of flood's connections, to the socket or over HTTP. Any failure but `overloaded` ends the program. A
 * caller belongs to one thread; they share the target. */
#ifndef BENCH_FLOOD_CALLER_H
#define BENCH_FLOOD_CALLER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct flood_target {
    const char *address; /* a socket's path, or a port */
    const char *request; /* as it travels */
    size_t request_bytes;
    char *result; /* all that follows a good reply's head */
    size_t result_bytes;
};

enum flood_manner {
    FLOOD_WRITES_FIRST, /* reads only when it has written everything, as most clients do */
    FLOOD_WATCHES,      /* notes when a reply arrives, and writes on */
    FLOOD_HANGS_UP,     /* at a reply that arrives while it writes */
};

struct flood_caller {
    const struct flood_target *target;
    enum flood_manner manner;
    int fd;
};

struct flood_call {
    bool refused;
    uint64_t began_ns, ended_ns;
    uint64_t noticed_ns; /* when the reply arrived; 0 for a caller that does not look */
};

/* Makes one call alone, whose result all others must match. */
void flood_learn_result(struct flood_target *target);

void flood_open(struct flood_caller *caller, const struct flood_target *target, enum flood_manner manner);
struct flood_call flood_call(struct flood_caller *caller);

_Noreturn void flood_fail(const char *what);

#endif

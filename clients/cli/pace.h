/* Waiting for a moment more exactly than a sleep can. Any thread. */
#ifndef CLIENTS_CLI_PACE_H
#define CLIENTS_CLI_PACE_H

#include <stdint.h>

/* Sleeps until shortly before `due_ns` on clock_now_ns(), and spins for the rest. */
void pace_wait_until(uint64_t due_ns);

#endif

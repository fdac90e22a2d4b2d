/* Waiting for a moment more exactly than a sleep can. Any thread. */
#ifndef CLIENTS_CLI_PACE_H
#define CLIENTS_CLI_PACE_H

#include <stdbool.h>
#include <stdint.h>

/* The time of a schedule's moments, from 1 on. An irregular one lies anywhere in the period that it ends. */
uint64_t pace_moment_ns(uint64_t moment, double rate, bool irregular);

/* Sleeps until shortly before `due_ns` on clock_now_ns(), and spins for the rest. */
void pace_wait_until(uint64_t due_ns);

#endif

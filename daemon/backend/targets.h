/* Decides whether code built for a list of CUDA targets runs on a device. Needs no GPU. Any thread. */
#ifndef DAEMON_BACKEND_TARGETS_H
#define DAEMON_BACKEND_TARGETS_H

#include "proto/status.h"

/* The numbers are the exit statuses of `matmuld --supports`. */
enum targets_verdict { TARGETS_SUPPORTED, TARGETS_UNSUPPORTED, TARGETS_ERROR };

/* The targets of this build's CUDA module, separated by commas; empty without one. */
const char *targets_built(void);

/* `device` is like "sm_90"; `targets` is separated by commas, semicolons or spaces. Whatever the verdict,
 * `why` explains it. */
enum targets_verdict targets_judge(const char *device, const char *targets, struct error *why);

#endif

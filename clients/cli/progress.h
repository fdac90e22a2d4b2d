/* Shows on a terminal how far the daemon's load has come, while a command waits for it. */
#ifndef CLIENTS_CLI_PROGRESS_H
#define CLIENTS_CLI_PROGRESS_H

#include "clients/cli/cli.h"

/* Call the first once the options are parsed, and the second before printing anything. Neither does anything
 * unless standard error is a terminal. */
void progress_start(const struct cli *cli);
void progress_stop(void);

#endif

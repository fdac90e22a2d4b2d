/* Runs an inference on the engine and sends its response, which is written off the loop if it is long.
 * Loop thread only. */
#ifndef DAEMON_FRONT_KSERVE_COMPUTE_H
#define DAEMON_FRONT_KSERVE_COMPUTE_H

#include "daemon/front/kserve/inference.h"

/* The inference is valid and wholly read. It is now either accepted and away, or refused. */
void compute_begin(struct inference *infer);

#endif

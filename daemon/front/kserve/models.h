/* The KServe v2 pages that describe the server and its models. A model is a matrix, with the input A and the
 * output C. Loop thread only. */
#ifndef DAEMON_FRONT_KSERVE_MODELS_H
#define DAEMON_FRONT_KSERVE_MODELS_H

#include "daemon/front/exchange.h"

/* Triton's clients want an integer, so the matrix's own version travels as a parameter. */
#define MODEL_VERSION "1"

extern const struct operation kserve_infer; /* infer.c */
extern const struct operation models_server, models_index, models_metadata, models_ready, models_config,
    models_statistics, models_all_statistics;

#endif

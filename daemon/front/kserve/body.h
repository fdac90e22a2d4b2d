/* The JSON of a KServe v2 inference request. Any thread. */
#ifndef DAEMON_FRONT_KSERVE_BODY_H
#define DAEMON_FRONT_KSERVE_BODY_H

#include "daemon/front/ops/gemm.h"

/* An inference's task. */
struct inference {
    struct gemm gemm;
    bool binary_output;
    uint64_t class_count; /* of a classification, as asked for; 0 for none */
};

/* The datatype that KServe gives to `dtype`; FP64 for DTYPE_NONE. */
const char *kserve_datatype(enum dtype dtype);

/* An operation's `decode`. The frame starts zeroed, but for the matrix. */
MUST_CHECK bool kserve_body_decode(struct exchange *exchange, const json_t *root, struct error *error);

#endif

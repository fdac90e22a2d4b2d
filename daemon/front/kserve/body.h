/* Reads the JSON of a KServe v2 inference request. Works on plain bytes. Any thread. */
#ifndef DAEMON_FRONT_KSERVE_BODY_H
#define DAEMON_FRONT_KSERVE_BODY_H

#include "daemon/core/request.h"
#include "daemon/front/memory/budget.h"

enum { KSERVE_ID_MAX = 256 };

/* It points into itself, so it stays where it was parsed. */
struct kserve_body {
    struct gemm_call call; /* all but `matrix`; a classification is its `top_k` */
    char label[MATRIX_LABEL_MAX + 1];
    char id[KSERVE_ID_MAX + 1];
    bool has_id, binary_output;
    uint64_t binary_bytes; /* of A, after the JSON; 0 if it came as `data` */
    enum dtype named_dtype;
    float *values; /* A, if it came as `data`; `call.dtype` is then f32, whichever type was named */

    struct budget *budget;
    size_t values_bytes;
};

/* The datatype that KServe gives to `dtype`. */
const char *kserve_datatype(enum dtype dtype);

/* Release the body whether or not this succeeds. */
MUST_CHECK bool kserve_body_parse(struct kserve_body *body, const char *text, size_t bytes,
                                  struct budget *budget, struct error *error);
/* Frees `values`, and leaves the rest. Harmless on a zeroed body, and when repeated. */
void kserve_body_release(struct kserve_body *body);

#endif

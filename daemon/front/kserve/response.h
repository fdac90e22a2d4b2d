/* Writes the body of a KServe v2 inference response. Any one thread at a time. */
#ifndef DAEMON_FRONT_KSERVE_RESPONSE_H
#define DAEMON_FRONT_KSERVE_RESPONSE_H

#include "daemon/front/kserve/body.h"
#include "daemon/front/memory/tensor.h"

/* A validated request, and where its result is or will be. */
struct kserve_result {
    const struct kserve_body *body;
    const struct request *request;
    const struct tensor *c, *indices;
};

struct kserve_response {
    char *text; /* the caller's to free; NULL if memory ran out */
    size_t text_bytes;
    size_t json_bytes; /* what follows them in `text` is binary */
    bool c_follows;    /* the bytes of `c`, as they are */
};

/* The most that `text` will take. It needs no result yet, and grows with the time that writing takes. */
uint64_t kserve_response_capacity(const struct kserve_result *result);

void kserve_response_write(const struct kserve_result *result, struct kserve_response *response);

#endif

/* One KServe inference and what it holds. infer.c reads it, and compute.c runs and answers it. It ends with
 * its visit's request or, if it is away then, when it returns. Loop thread only. */
#ifndef DAEMON_FRONT_KSERVE_INFERENCE_H
#define DAEMON_FRONT_KSERVE_INFERENCE_H

#include "daemon/front/http/visit.h"
#include "daemon/front/kserve/response.h"
#include "daemon/front/submission.h"

#define JSON_LENGTH_HEADER "Inference-Header-Content-Length"

struct inference {
    struct body_reader reader;
    struct site *site;
    struct visit *visit; /* NULL once it is over */
    char model[MATRIX_NAME_MAX + 2];
    bool away; /* another thread or the pool has it, and the visit is paused */
    struct error error;

    bool json_is_all; /* else `json_limit` is its length, and A may follow */
    uint64_t json_limit;
    char *json;
    size_t json_bytes, json_capacity, json_charged_bytes;
    struct kserve_body body;

    struct submission submission; /* its request is valid once it has a matrix */
    struct flow flow;
    struct tensor a, c, indices;
    size_t a_received;
    struct kserve_response response;
    size_t response_charged_bytes;
    size_t visit_charged_bytes; /* for what HTTP holds on its behalf */

    struct errand errand;
};

/* NULL if memory ran out. */
struct inference *inference_create(struct visit *visit, const char *model);
void inference_destroy(struct inference *infer);

/* Raises the charge for one of its buffers to `bytes`. A small one is free, since their number is limited. */
MUST_CHECK bool inference_charge(struct inference *infer, size_t *charged_bytes, uint64_t bytes);
/* What HTTP needs to send the valid request's result. */
size_t inference_block_bytes(const struct inference *infer);
void inference_release_json(struct inference *infer);
/* Gives back every buffer, and the matrix. */
void inference_release(struct inference *infer);

/* Counts and answers `infer->error`. What was received goes at once, since skipping the rest may take long.
 */
void inference_refuse(struct inference *infer);

void inference_leave(struct inference *infer);
/* False if nobody waits for it any longer, and then it may be gone. */
MUST_CHECK bool inference_return(struct inference *infer);

struct kserve_result inference_result(const struct inference *infer);

#endif

/* A product, as the socket and KServe both ask for it. `exchange->frame` states it, and the exchange's task
 * begins with a `struct gemm`. */
#ifndef DAEMON_FRONT_OPS_GEMM_H
#define DAEMON_FRONT_OPS_GEMM_H

#include "daemon/front/exchange.h"
#include "daemon/front/shm/region.h"

struct gemm {
    /* Set by the decoder. With f64 rows, `frame.dtype` is the type that the client named for them, if any. */
    enum { ROWS_AS_STATED, ROWS_F64_DECODED, ROWS_F64_IN_BODY } rows_form;
    double *decoded;  /* from malloc */
    bool wide_result; /* it goes out through gemm_result as f64, so rows can be scaled into f32's range */

    struct request request; /* its matrix is held only once `exchange` is set */
    struct exchange *exchange;
    struct loop_queue *loop_queue; /* a copy, so that the engine thread need not read the session */
    struct region *regions[2];
    int *exponents;   /* of the powers of two that f64 rows were divided by; NULL if that needs no undoing */
    float *narrowed;  /* one such row */
    uint64_t bad_row; /* the first that f32 cannot hold, or `request.rows` */
};

/* The steps of `struct operation`. The first leaves `reply_bytes` and `sends_results` to the caller. */
MUST_CHECK bool gemm_prepare(struct exchange *exchange, struct error *error);
MUST_CHECK bool gemm_run(struct exchange *exchange, struct error *error);
void gemm_release(struct exchange *exchange);
/* The part of gemm_prepare that follows from a validated request. */
void gemm_describe_tensors(struct exchange *exchange);

/* gemm_numbers.c: rows and results that travel as JSON or as f64. Any thread. */

/* Reads the rows of `frame.shape` from a list of rows or, unless `nested`, of numbers. It has that shape. */
MUST_CHECK bool gemm_decode_rows(struct exchange *exchange, const json_t *list, bool nested,
                                 struct error *error);
/* For the socket's `a`, which also gives the shape. */
MUST_CHECK bool gemm_decode_a(struct exchange *exchange, const json_t *rows, struct error *error);
/* Fills `request.a` from the f64 rows, and sets `bad_row`. */
void gemm_narrow_rows(struct gemm *gemm);

double gemm_result(const struct gemm *gemm, uint64_t row, uint32_t column);
int32_t gemm_index(const struct gemm *gemm, uint64_t row, uint32_t column);
/* The most that the next adds: `,"c":[[…],…]`, and with top_k `,"indices":[[…],…]`. */
uint64_t gemm_rows_bound(const struct gemm *gemm);
void gemm_write_rows(const struct gemm *gemm, struct text *text);

#endif

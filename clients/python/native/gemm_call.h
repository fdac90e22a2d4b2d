/* One product's way to the daemon and back, in steps between which the caller can look at signals.
 * Tall rows in ordinary memory go in pieces, so that the daemon works while they are being copied.
 * The connection's thread only; needs no GIL. */
#ifndef CLIENTS_PYTHON_NATIVE_GEMM_CALL_H
#define CLIENTS_PYTHON_NATIVE_GEMM_CALL_H

#include <stdbool.h>

#include "clients/c/matmuld.h"

/* Pieces go in rounds, each through one staging buffer. */
struct gemm_call {
    mmd_client *client;
    const mmd_request *request;
    const char *search; /* as for gemm_submit; the caller may set it after gemm_call_begin */
    mmd_result result;  /* its columns, version and label hold for every row */
    bool in_pieces;
    size_t a_row_bytes, c_row_bytes;
    uint64_t first_row, round_rows, piece_rows;
    mmd_buffer *staging;
    unsigned submitted, collected; /* of this round */
};

/* `request` must outlive the call, and its `c_bytes` be just what its rows need. */
void gemm_call_begin(struct gemm_call *call, mmd_client *client, const mmd_request *request);
/* MMD_OK at the end. After MMD_PENDING and MMD_INTERRUPTED it may be called again. */
MMD_CHECK mmd_status gemm_call_step(struct gemm_call *call, int64_t wait_us);
/* Abandons whatever is outstanding. */
void gemm_call_end(struct gemm_call *call);

#endif

#include "clients/python/native/gemm_call.h"

#include <string.h>

#include "clients/c/client.h"
#include "clients/python/native/parallel_copy.h"
#include "proto/arithmetic.h"

enum {
    PIECE_BYTES_MIN = 512 << 10,
    ROUND_BYTES = 32 << 20,
    ROW_STEP = 16, /* keeps every piece of A and C aligned for use in place */
};

static uint64_t rows_for(const struct gemm_call *call, size_t bytes) {
    return round_up(divide_up(bytes, call->a_row_bytes), ROW_STEP);
}

static unsigned piece_count(const struct gemm_call *call) {
    return (unsigned)divide_up(call->round_rows, call->piece_rows);
}

static size_t row_bytes_of(const mmd_request *request) {
    return request->k * (request->dtype == MMD_F32 ? 4 : 2);
}

/* Top-k and reductions stay whole: their matrices are large, and each piece would be a pass over one. */
static bool suits_pieces(const mmd_client *client, const mmd_request *request) {
    return request->m * row_bytes_of(request) >= 2 * (size_t)PIECE_BYTES_MIN && request->a && request->c &&
           !request->top_k && !request->reduce && client->transport != MMD_TRANSPORT_PAYLOAD &&
           !heap_find(client->heap, request->a);
}

void gemm_call_begin(struct gemm_call *call, mmd_client *client, const mmd_request *request) {
    bool in_pieces = suits_pieces(client, request);
    *call = (struct gemm_call){
        .client = client, .request = request, .result.size = sizeof call->result, .in_pieces = in_pieces};
    if (in_pieces) {
        call->a_row_bytes = row_bytes_of(request);
        call->c_row_bytes = request->c_bytes / request->m;
    }
}

static void end_round(struct gemm_call *call) {
    mmd_buffer_free(call->staging);
    call->staging = NULL;
    call->submitted = call->collected = 0;
}

void gemm_call_end(struct gemm_call *call) {
    mmd_abandon(call->client);
    end_round(call);
}

static mmd_status start_again_whole(struct gemm_call *call) {
    gemm_call_end(call);
    call->in_pieces = false;
    return MMD_PENDING;
}

static mmd_status submit_piece(struct gemm_call *call) {
    uint64_t row = call->submitted * call->piece_rows;
    mmd_request piece = *call->request;
    piece.m = least(call->piece_rows, call->round_rows - row);
    piece.a = (char *)mmd_buffer_data(call->staging) + row * call->a_row_bytes;
    piece.c = (char *)piece.c + (call->first_row + row) * call->c_row_bytes;
    piece.c_bytes = piece.m * call->c_row_bytes;
    mmd_status status = mmd_submit(call->client, &piece);
    call->submitted += status == MMD_OK;
    return status;
}

static mmd_status start_round(struct gemm_call *call) {
    call->round_rows = least(call->request->m - call->first_row, rows_for(call, ROUND_BYTES));
    size_t bytes = call->round_rows * call->a_row_bytes;
    size_t share_bytes = divide_up(bytes, COPY_PIECES_MAX);
    call->piece_rows = rows_for(call, share_bytes > PIECE_BYTES_MIN ? share_bytes : PIECE_BYTES_MIN);
    mmd_status status = mmd_buffer_alloc(call->client, bytes, &call->staging);
    if (status != MMD_OK)
        return status == MMD_PENDING || status == MMD_INTERRUPTED ? status : start_again_whole(call);

    struct parallel_copy copy = {
        .to = mmd_buffer_data(call->staging),
        .from = (const char *)call->request->a + call->first_row * call->a_row_bytes,
        .bytes = bytes,
        .piece_bytes = call->piece_rows * call->a_row_bytes,
    };
    parallel_copy_start(&copy);
    while (status == MMD_OK && call->submitted < piece_count(call)) {
        parallel_copy_await(&copy, call->submitted);
        status = submit_piece(call);
    }
    parallel_copy_finish(&copy);
    return status;
}

static mmd_status collect_piece(struct gemm_call *call, int64_t wait_us) {
    mmd_result piece = {.size = sizeof piece};
    mmd_status status = mmd_wait(call->client, &piece, wait_us);
    if (status != MMD_OK)
        return status;
    if (call->first_row == 0 && call->collected == 0)
        call->result = piece;
    call->collected++;
    bool same = piece.version == call->result.version && strcmp(piece.label, call->result.label) == 0;
    return same ? MMD_OK : start_again_whole(call);
}

static mmd_status step_in_pieces(struct gemm_call *call, int64_t wait_us) {
    mmd_status status = call->staging ? MMD_OK : start_round(call);
    while (status == MMD_OK && call->submitted < piece_count(call))
        status = submit_piece(call);
    while (status == MMD_OK && call->collected < call->submitted)
        status = collect_piece(call, wait_us);
    /* A refusal's message should count the caller's rows, and pieces may have used up shared memory. */
    if (status == MMD_BAD_REQUEST || status == MMD_OVERLOADED)
        return start_again_whole(call);
    if (status != MMD_OK)
        return status;
    end_round(call);
    call->first_row += call->round_rows;
    return call->first_row == call->request->m ? MMD_OK : MMD_PENDING;
}

mmd_status gemm_call_step(struct gemm_call *call, int64_t wait_us) {
    if (call->submitted == 0) {
        /* An abandoned request may still be writing to a buffer that this one uses. */
        mmd_status status = mmd_wait(call->client, NULL, wait_us);
        if (status != MMD_IDLE)
            return status;
    }
    if (call->in_pieces)
        return step_in_pieces(call, wait_us);
    if (call->submitted == 0) {
        mmd_status status = gemm_submit(call->client, call->request, call->search);
        if (status != MMD_OK)
            return status;
        call->submitted = 1;
    }
    return mmd_wait(call->client, &call->result, wait_us);
}

#include "clients/python/native/trip.h"

#include <string.h>

#include "clients/c/client.h"
#include "clients/python/native/stage.h"
#include "proto/arithmetic.h"

enum {
    PIECE_BYTES_MIN = 512 << 10,
    ROUND_BYTES = 32 << 20,
    ROW_STEP = 16, /* keeps every piece of A and C aligned for use in place */
};

static uint64_t rows_for(const struct trip *trip, size_t bytes) {
    return round_up(divide_up(bytes, trip->a_row_bytes), ROW_STEP);
}

static unsigned piece_count(const struct trip *trip) {
    return (unsigned)divide_up(trip->round_rows, trip->piece_rows);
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

void trip_begin(struct trip *trip, mmd_client *client, const mmd_request *request) {
    bool in_pieces = suits_pieces(client, request);
    *trip = (struct trip){
        .client = client, .request = request, .result.size = sizeof trip->result, .in_pieces = in_pieces};
    if (in_pieces) {
        trip->a_row_bytes = row_bytes_of(request);
        trip->c_row_bytes = request->c_bytes / request->m;
    }
}

static void end_round(struct trip *trip) {
    mmd_buffer_free(trip->staging);
    trip->staging = NULL;
    trip->submitted = trip->collected = 0;
}

void trip_end(struct trip *trip) {
    mmd_abandon(trip->client);
    end_round(trip);
}

static mmd_status start_again_whole(struct trip *trip) {
    trip_end(trip);
    trip->in_pieces = false;
    return MMD_PENDING;
}

static mmd_status submit_piece(struct trip *trip) {
    uint64_t row = trip->submitted * trip->piece_rows;
    mmd_request piece = *trip->request;
    piece.m = least(trip->piece_rows, trip->round_rows - row);
    piece.a = (char *)mmd_buffer_data(trip->staging) + row * trip->a_row_bytes;
    piece.c = (char *)piece.c + (trip->first_row + row) * trip->c_row_bytes;
    piece.c_bytes = piece.m * trip->c_row_bytes;
    mmd_status status = mmd_submit(trip->client, &piece);
    trip->submitted += status == MMD_OK;
    return status;
}

static mmd_status start_round(struct trip *trip) {
    trip->round_rows = least(trip->request->m - trip->first_row, rows_for(trip, ROUND_BYTES));
    size_t bytes = trip->round_rows * trip->a_row_bytes;
    size_t share_bytes = divide_up(bytes, STAGE_PIECES_MAX);
    trip->piece_rows = rows_for(trip, share_bytes > PIECE_BYTES_MIN ? share_bytes : PIECE_BYTES_MIN);
    mmd_status status = mmd_buffer_alloc(trip->client, bytes, &trip->staging);
    if (status != MMD_OK)
        return status == MMD_PENDING || status == MMD_INTERRUPTED ? status : start_again_whole(trip);

    struct stage stage = {
        .to = mmd_buffer_data(trip->staging),
        .from = (const char *)trip->request->a + trip->first_row * trip->a_row_bytes,
        .bytes = bytes,
        .piece_bytes = trip->piece_rows * trip->a_row_bytes,
    };
    stage_start(&stage);
    while (status == MMD_OK && trip->submitted < piece_count(trip)) {
        stage_await(&stage, trip->submitted);
        status = submit_piece(trip);
    }
    stage_finish(&stage);
    return status;
}

static mmd_status collect_piece(struct trip *trip, int64_t wait_us) {
    mmd_result piece = {.size = sizeof piece};
    mmd_status status = mmd_wait(trip->client, &piece, wait_us);
    if (status != MMD_OK)
        return status;
    if (trip->first_row == 0 && trip->collected == 0)
        trip->result = piece;
    trip->collected++;
    bool same = piece.version == trip->result.version && strcmp(piece.label, trip->result.label) == 0;
    return same ? MMD_OK : start_again_whole(trip);
}

static mmd_status step_in_pieces(struct trip *trip, int64_t wait_us) {
    mmd_status status = trip->staging ? MMD_OK : start_round(trip);
    while (status == MMD_OK && trip->submitted < piece_count(trip))
        status = submit_piece(trip);
    while (status == MMD_OK && trip->collected < trip->submitted)
        status = collect_piece(trip, wait_us);
    /* A refusal's message should count the caller's rows, and pieces may have used up shared memory. */
    if (status == MMD_BAD_REQUEST || status == MMD_OVERLOADED)
        return start_again_whole(trip);
    if (status != MMD_OK)
        return status;
    end_round(trip);
    trip->first_row += trip->round_rows;
    return trip->first_row == trip->request->m ? MMD_OK : MMD_PENDING;
}

mmd_status trip_step(struct trip *trip, int64_t wait_us) {
    if (trip->submitted == 0) {
        /* An abandoned request may still be writing to a buffer that this one uses. */
        mmd_status status = mmd_wait(trip->client, NULL, wait_us);
        if (status != MMD_IDLE)
            return status;
    }
    if (trip->in_pieces)
        return step_in_pieces(trip, wait_us);
    if (trip->submitted == 0) {
        mmd_status status = mmd_submit(trip->client, trip->request);
        if (status != MMD_OK)
            return status;
        trip->submitted = 1;
    }
    return mmd_wait(trip->client, &trip->result, wait_us);
}

/* What the host and the resident kernel exchange. Plain C, shared by both; see params.h for the terms.
 *
 * The kernel moves K in *stages* of four atoms. A *slot* of shared memory holds one stage of 16 columns of B,
 * or of 8 rows of A, which is what one warp multiplies. */
#ifndef KERNELS_CUDA_RESIDENT_PARAMS_H
#define KERNELS_CUDA_RESIDENT_PARAMS_H

#include "kernels/cuda/params.h"

enum {
    STAGE_ATOMS = 4,
    STAGE_ROW_BYTES = STAGE_ATOMS * ATOM_ROW_BYTES,
    WARP_COLUMNS = 16,
    WARP_ROWS = 8,
    B_SLOT_BYTES = WARP_COLUMNS * STAGE_ROW_BYTES,
    A_SLOT_BYTES = WARP_ROWS * STAGE_ROW_BYTES,

    MULTIPLY_WARPS = 4,
    B_FEED_WARPS = 4, /* the slots of B are a multiple of this, */
    A_FEED_WARPS = 8, /* and those of A of this */
    LINK_WARPS = 4,
    B_SLOTS_MAX = 20,
    A_SLOTS_MAX = 16,
    RESIDENT_THREADS = 32 * (MULTIPLY_WARPS + B_FEED_WARPS + A_FEED_WARPS + LINK_WARPS),

    RESIDENT_ROWS_MAX = 256,
    RESIDENT_TOP_K_MAX = 32,
    LINK_PAIRS_MAX = 64,   /* of blocks that move rows across the link */
    COLLECT_COLUMNS = 512, /* of a row's results, which a collector takes at once */

    /* In device memory. Half of `relayed` holds twice each row's shift, which is never RESIDENT_EMPTY, and
     * then the rows, in whole stages. */
    RELAYED_SHIFTS_BYTES = RESIDENT_ROWS_MAX * sizeof(uint32_t),
    RELAYED_ROWS_BYTES = 2 << 20,
    RELAYED_HALF_BYTES = RELAYED_SHIFTS_BYTES + RELAYED_ROWS_BYTES,
    RESIDENT_RESULTS_BYTES = 2 << 20,
    RESIDENT_RANKS_BYTES = LINK_PAIRS_MAX * RESIDENT_TOP_K_MAX * sizeof(uint64_t),
};

/* With no rows, it only has the blocks load the start of B. */
struct resident_request {
    uint64_t a, c, indices; /* of the first row; the others follow it, unless there is a table */
    uint64_t b, vectors;
    uint32_t n, k;
    uint32_t generation; /* a request for any other makes the kernel leave */
    uint16_t rows;
    uint16_t
        stale_stages; /* of rows, in the half of `relayed` that it does not use, and clears for the next */
    uint8_t top_k, output, a_type, type, vector_count;
    uint8_t column_warps, row_warps; /* 1, 2 or 4, and together at most MULTIPLY_WARPS */
    uint8_t half : 1, uses_table : 1, normalize : 1, has_shifts : 1;
    uint8_t only_copies : 1; /* every row is whole pieces of the matrix's type, and is multiplied as it is */
};

/* A request is read while it is being replaced. So it is posted 32 bits at a time, each below the request's
 * sequence number in one word, and is whole when those numbers agree. */
enum { POST_WORDS = sizeof(struct resident_request) / sizeof(uint32_t) };

/* In host memory. Pair i writes a request's sequence number to done[i] once its results have arrived. */
struct resident_mailbox {
    uint64_t post[POST_WORDS] __attribute__((aligned(128)));
    uint32_t done[LINK_PAIRS_MAX] __attribute__((aligned(128)));
    struct row_entry table[RESIDENT_ROWS_MAX] __attribute__((aligned(128)));
};

/* Every word of `relayed`, `results` and `ranks` holds this before it is used, and blocks wait for it to
 * change. That spares the writer a fence and a flag. It is a NaN in every type, and so never has to stand for
 * itself.
 */
#define RESIDENT_EMPTY 0xffffffffU

struct resident_params {
    uint64_t mailbox;
    uint64_t copy;    /* block 0's copy of the mailbox, in device memory like the next three */
    uint64_t relayed; /* two halves, which requests use in turn */
    uint64_t results; /* float[rows][n, padded to COLUMN_ALIGNMENT] */
    uint64_t ranks;   /* the top k of each part of a row */
    uint32_t patience_ns;
    uint32_t generation;
    uint32_t sequence; /* of the last request before the launch */
    uint32_t a_slots, b_slots;
    uint32_t link_pairs;
};

NUMERICS uint32_t stages_of(uint32_t k, uint32_t type) {
    return (k * value_bytes((enum value_type)type) + STAGE_ROW_BYTES - 1) / STAGE_ROW_BYTES;
}

NUMERICS uint32_t result_row_bytes(uint32_t n) {
    return (n + COLUMN_ALIGNMENT - 1) / COLUMN_ALIGNMENT * COLUMN_ALIGNMENT * sizeof(float);
}

/* The collectors that share each row. Each costs a fence across the link, so several rows that are only
 * stored get fewer. */
NUMERICS uint32_t row_parts(const struct resident_request *request, uint32_t link_pairs) {
    uint32_t columns = request->top_k != 0 || request->rows == 1 ? COLLECT_COLUMNS : 4 * COLLECT_COLUMNS;
    uint32_t wanted = (request->n + columns - 1) / columns;
    uint32_t most = request->rows < link_pairs ? link_pairs / request->rows : 1;
    return wanted < most ? wanted : most;
}

/* The first this many pairs collect its results, and answer. */
NUMERICS uint32_t answering_pairs(const struct resident_request *request, uint32_t link_pairs) {
    uint32_t parts = request->rows * row_parts(request, link_pairs);
    return parts < link_pairs ? parts : link_pairs;
}

#endif

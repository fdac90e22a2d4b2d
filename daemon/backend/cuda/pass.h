/* What the slices of one pass share on the device: its rows of A, where their results go, and how far their
 * selection has come. Opened and closed with the backend; otherwise for the engine thread. */
#ifndef DAEMON_BACKEND_CUDA_PASS_H
#define DAEMON_BACKEND_CUDA_PASS_H

#include "daemon/backend/cuda/sizing.h"

enum { PASS_COPIES_MAX = 4 }; /* segments that are worth a copy call each */

struct device_pass {
    struct gpu *gpu;
    uint64_t a, state, table, thresholds, shifts; /* one allocation, starting at `a` */
    struct row_entry *host_table;                 /* which the gather reads */
    cudaEvent_t arrived, selected;

    struct row_map rows;
    enum row_output common_output; /* if every row is dense and of one type, else OUTPUT_NONE */
    bool converts;
};

MUST_CHECK bool pass_open(struct device_pass *pass, struct gpu *gpu, struct error *error);
void pass_close(struct device_pass *pass);

/* Where a segment's rows come from and go to. */
struct row_map segment_rows(const struct segment *segment, const struct backend_matrix *matrix);
/* The same for each row of a slice, one by one. */
void slice_list_rows(const struct slice *slice, struct row_entry *table);
/* Whether any of its rows is not of the matrix's type. */
bool slice_converts(const struct slice *slice);

/* With a pass's first slice: describe it, then bring its rows in by one of the two ways. */
void pass_describe(struct device_pass *pass, const struct slice *slice);
bool pass_prefers_copies(const struct device_pass *pass, const struct slice *slice, bool alone);
MUST_CHECK cudaError_t pass_copy(const struct device_pass *pass, const struct slice *slice,
                                 cudaStream_t stream);
MUST_CHECK cudaError_t pass_gather(const struct device_pass *pass, const struct slice *slice,
                                   cudaStream_t stream);

static inline bool slice_is_last(const struct slice *slice) {
    return slice->first_column + slice->columns == slice->matrix->n;
}

#endif

/* How many rows a pass takes, and how many columns a slice. Pure functions; any thread. */
#ifndef DAEMON_BACKEND_CUDA_SIZING_H
#define DAEMON_BACKEND_CUDA_SIZING_H

#include "daemon/backend/cuda/weights.h"

enum {
    SIZING_A_BYTES = 6 << 20,    /* the most in a pass's rows of A */
    SIZING_SLICED_ROWS = 256,    /* the most in a pass of more than one slice */
    SIZING_VALUES = 256 * 67584, /* the most rows × columns in a slice */
};

enum traffic {
    TRAFFIC_SOLITARY, /* one stream of rows has the device to itself, so nobody waits behind its slices */
    TRAFFIC_MIXED,
    TRAFFIC_SWARM, /* many small requests keep coming, so what waits now is not the last of anything */
};

uint32_t sizing_rows(const struct backend_matrix *matrix, uint64_t waiting_rows, enum traffic traffic);
uint32_t sizing_columns(const struct gpu *gpu, const struct slice *slice);

/* The tallest pass over a matrix with this shape. */
uint32_t sizing_rows_max(struct padded_shape shape);

/* Whether one slice can take these rows by the whole shape and stage the results, as cuBLASLt needs. */
bool sizing_stages_whole(struct padded_shape shape, uint32_t rows);

/* Whether results are few enough for our kernel to write them across the link, given the choice. */
bool sizing_is_direct(uint32_t rows, uint64_t row_bytes);

/* Whether this slice is a short first one, whose selection the rest of its pass waits for. */
bool sizing_finds_thresholds(const struct slice *slice);

#endif

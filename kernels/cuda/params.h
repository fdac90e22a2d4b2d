/* What the host passes to each CUDA kernel. Plain C, shared by the kernels and their launchers.
 *
 * Pointers are device addresses. On the device a row of A or B is `row_bytes` long: K values, padded with
 * zeros to whole *atoms* of 128 bytes. B is padded with rows of zeros to a multiple of 64 as well. A `type`
 * is an enum value_type. */
#ifndef KERNELS_CUDA_PARAMS_H
#define KERNELS_CUDA_PARAMS_H

#include "kernels/numerics.h"

enum {
    ATOM_ROW_BYTES = 128,
    COLUMN_ALIGNMENT = 64,
    GROUP_COLUMNS = 16, /* the leaves of top-k's and the reductions' tree */
};

enum row_output {
    OUTPUT_F16 = VALUES_F16,
    OUTPUT_BF16 = VALUES_BF16,
    OUTPUT_F32 = VALUES_F32,
    OUTPUT_TOP_K,
    OUTPUT_SUM,
    OUTPUT_MIN,
    OUTPUT_MAX,
    OUTPUT_NANMIN,
    OUTPUT_NANMAX,
    OUTPUT_LOGSUMEXP,
    OUTPUT_NONE, /* a row of padding */
};

/* Where one row of a batch comes from and goes to. `c` is the address of column 0. */
struct row_entry {
    uint64_t a, c, indices;
    uint32_t top_k;
    uint16_t output;
    uint16_t a_type;
} __attribute__((aligned(16)));

/* A batch's rows: one entry for each in `table`, or, without one, `first` and even steps from it. */
struct row_map {
    struct row_entry first;
    uint64_t table;
    uint64_t a_step_bytes, c_step_bytes;
    uint32_t count;
};

/* What `finish` leaves for `select_rows`, for one slice. Between slices every summary's key is 0: `finish`
 * skips the groups that cannot reach a row's top k, and `select_rows` clears those that it reads. */
struct selection {
    uint64_t scores;     /* float[rows][pitch]; written only for top-k */
    uint64_t summaries;  /* struct group_summary[rows][pitch / GROUP_COLUMNS]; 0 when every row is dense */
    uint64_t thresholds; /* uint32_t[rows]: the key of each row's k-th best so far, or 0 */
    uint32_t pitch;
};

struct group_summary {
    uint32_t key; /* of the group's best value */
    float sum;
} __attribute__((aligned(8)));

struct finish_params {
    struct row_map rows;
    struct selection selection;
    uint64_t shifts; /* int32_t[rows], as row_shift gives them; 0 when no row can have one */
    uint64_t vectors;
    uint32_t vector_count;
    uint32_t first_column, columns;
    uint32_t type, normalize, has_dense_rows;
};

enum { GATHER_THREADS = 128, GATHER_BLOCK_K = GATHER_THREADS * 8 };

/* The rows that a matrix is multiplied with. */
struct row_format {
    uint32_t k, row_bytes, type, normalize;
};

struct gather_params {
    struct row_map rows;
    uint64_t a;
    uint64_t table_copy; /* receives rows.table, which lies in host memory */
    uint64_t thresholds; /* zeroed */
    uint64_t shifts;
    struct row_format format;
};

/* There are two tile kernels, named for the rows in a block. */
enum { TILE_THREADS = 128, TILE_COLUMNS = 64, TILE_ROWS_FEW = 16, TILE_ROWS_MANY = 64 };
enum { TILE_STAGES_BYTES = 70 << 10 };

/* For the tile and reference kernels. `b` is the slice's first column. */
struct tile_params {
    struct finish_params finish;
    uint64_t a, b;
    uint32_t row_bytes;
};

/* A CUtensorMap over (k within an atom, row, atom), with the 128-byte swizzle. */
struct tensor_map {
    uint64_t opaque[16];
} __attribute__((aligned(64)));

enum { WARPGROUPS_MAX = 2, WARPGROUP_STAGES_MAX = 8 };

/* The rows in a block of each warpgroup kernel, which is named for the atoms in its stages. They are any
 * multiple of 8, but with a linked epilogue a power of two: each height makes the linking longer. */
enum {
    WARPGROUP_4_ROWS_MAX = 32,
    WARPGROUP_2_ROWS_MAX = 96,
    WARPGROUP_1_ROWS_MIN = 72,
    WARPGROUP_1_ROWS_MAX = 256,
};

/* What the feeder needs comes first, because each line of the parameters is a cache miss on the way to its
 * first load. */
struct warpgroup_params {
    uint32_t readers; /* warps, besides the feeder */
    uint32_t atoms, stages, stage_atoms, stage_bytes;
    uint32_t block_rows, block_columns;
    uint32_t columns, column_step; /* from one of a block's tiles to its next */
    struct finish_params finish;
    struct tensor_map a, b;
};

enum {
    SELECT_THREADS = 1024,
    SELECT_COLUMNS_MAX = 135168,
    SELECT_STATE_BYTES = 8192, /* for each row, between the slices of a pass */
    /* Before those states lie the lists of the rows whose k is over SELECT_THREADS, with this many ranks of 8
     * bytes for each of the k. */
    SELECT_RANKS_PER_RESULT = 3,
    SELECT_LISTS_BYTES = 6 << 20,
};

struct select_params {
    struct row_map rows;
    struct selection selection;
    uint64_t state;
    uint32_t first_column, columns, is_last;
};

NUMERICS uint32_t row_bytes_of(uint32_t k, uint32_t type) {
    return (k * value_bytes((enum value_type)type) + ATOM_ROW_BYTES - 1) / ATOM_ROW_BYTES * ATOM_ROW_BYTES;
}

/* Whether rows of `a_type` must be read whole before any of their values can be converted. */
NUMERICS bool needs_whole_row(struct row_format format, uint32_t a_type) {
    return format.normalize || (a_type != format.type && format.type != VALUES_F32);
}

struct fill_params {
    uint64_t to, count, seed;
    uint32_t bf16;
};

/* Counts the values of `candidate`, f32 or narrowed, that are unlike the f32 `reference`. */
struct compare_params {
    uint64_t candidate, reference, count, unlike;
    uint32_t is_f32, bf16;
};

#endif

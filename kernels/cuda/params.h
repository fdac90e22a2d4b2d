/* What the host passes to each CUDA kernel. Plain C, shared by the kernels and their launchers.
 *
 * Pointers are device addresses. On the device a row of A or B is `pitch` 16-bit values long: K, padded with
 * zeros to whole *atoms* of 64. B is padded with rows of zeros to a multiple of 64 as well. */
#ifndef KERNELS_CUDA_PARAMS_H
#define KERNELS_CUDA_PARAMS_H

#include <stdint.h>

enum {
    ATOM_K = 64,
    ATOM_ROW_BYTES = 128,
    STAGE_ATOMS = 4, /* the few-rows and resident kernels move K in stages of this many atoms */
    STAGE_K = STAGE_ATOMS * ATOM_K,
    STAGES_MAX = 8,
    COLUMN_ALIGNMENT = 64,
    GROUP_COLUMNS = 16, /* the leaves of top-k's and the reductions' tree */
};

enum row_output {
    OUTPUT_NARROW, /* the matrix's dtype */
    OUTPUT_F32,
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
    uint16_t a_is_f32;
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
    uint64_t vectors;
    uint32_t vector_count;
    uint32_t first_column, columns;
    uint32_t bf16, has_dense_rows;
};

enum { GATHER_THREADS = 128, GATHER_BLOCK_K = GATHER_THREADS * 8 };

struct gather_params {
    struct row_map rows;
    uint64_t a;
    uint64_t table_copy; /* receives rows.table, which lies in host memory */
    uint64_t thresholds; /* zeroed */
    uint64_t overflowed; /* uint8_t[rows] */
    uint32_t k, pitch, bf16, normalize;
};

enum { TILE_THREADS = 128, TILE_SIDE = 64, TILE_STAGES = 3 };
enum { TILE_SHARED_BYTES = TILE_STAGES * 2 * TILE_SIDE * ATOM_ROW_BYTES + 1024 };

/* For the tile and reference kernels. `b` is the slice's first column. */
struct tile_params {
    struct finish_params finish;
    uint64_t a, b;
    uint32_t pitch;
};

/* A CUtensorMap over (k within an atom, row, atom), with the 128-byte swizzle. */
struct tensor_map {
    uint64_t opaque[16];
} __attribute__((aligned(64)));

enum { FEW_ROWS_WARPS_MAX = 4, WARPGROUPS_MAX = 2 };

/* The rows in a block of each warpgroup kernel, which is named for the atoms in its stages. They are any
 * multiple of 8, but with a linked epilogue a power of two: each height makes the linking longer. */
enum {
    WARPGROUP_4_ROWS_MAX = 32,
    WARPGROUP_2_ROWS_MAX = 96,
    WARPGROUP_1_ROWS_MIN = 72,
    WARPGROUP_1_ROWS_MAX = 256,
};

/* For the kernels that the tensor memory accelerator feeds: few-rows and warpgroup. What the feeder needs
 * comes first, because each line of the parameters is a cache miss on the way to its first load. */
struct fed_params {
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

enum {
    RESIDENT_ROWS_MAX = 256,
    RESIDENT_LINK_WARPS = 16,
    RESIDENT_THREADS = 32 * (5 + RESIDENT_LINK_WARPS),
    RESIDENT_RELAYS = 8,
    RESIDENT_RELAY_WARPS =
        8, /* in each: enough to fill the link, so that no later row holds up an earlier one */
    RESIDENT_COLLECTORS = 8,
    RESIDENT_COLLECT_COLUMNS = 128, /* of one row, for one warp */
    RESIDENT_SLOTS = 5,             /* in the ring that holds A */
    RESIDENT_SLOT_BYTES = 16 << 10,
    RESIDENT_K_MAX = 4096,
    RESIDENT_K_STAGES_MAX = RESIDENT_K_MAX / (STAGE_ATOMS * ATOM_K),
};

/* A post's words are read one by one while they are being replaced, so each ends in the low 16 bits of the
 * sequence number, and a post is whole when they all agree. */
enum { POST_TAG_SHIFT = 48 };
enum { POST_USES_TABLE = 1 << 16, POST_LONE_HALF = 1 << 17 };
enum post_word {
    POST_A,
    POST_C,       /* bit 0 asks for f32 */
    POST_CONTROL, /* 16 bits each, from the lowest: rows; the flags above; the generation */
    POST_SEQUENCE,
    POST_WORDS
};

struct resident_row {
    uint64_t a, c; /* as in a post */
} __attribute__((aligned(16)));

/* In host memory. Collector i writes a post's sequence number to done[i] once its share has arrived. */
struct resident_mailbox {
    uint64_t post[POST_WORDS] __attribute__((aligned(128)));
    uint64_t done[RESIDENT_COLLECTORS] __attribute__((aligned(128)));
    struct resident_row table[RESIDENT_ROWS_MAX] __attribute__((aligned(128)));
};

/* In device memory. */
struct resident_board {
    uint64_t post[POST_WORDS] __attribute__((aligned(128)));
    struct resident_row table[RESIDENT_ROWS_MAX] __attribute__((aligned(128)));
    /* The sequence number of the post whose stage of K has arrived for a group of 8 rows. */
    uint64_t arrived[RESIDENT_ROWS_MAX / 8][RESIDENT_K_STAGES_MAX] __attribute__((aligned(128)));
};

/* A word of `results` or `lone` holds this until it is written. It is a NaN, and so never has to stand for
 * itself. */
#define RESIDENT_EMPTY 0xffffffffU

struct resident_params {
    struct finish_params finish; /* its rows are unused */
    uint64_t mailbox, board;
    uint64_t a;       /* for each group of 8 rows, its stages */
    uint64_t results; /* float[rows][columns] */
    uint64_t lone;    /* two single rows */
    uint64_t b;
    uint64_t first_sequence, patience_ns;
    uint32_t generation; /* a post for any other sends the kernel away */
    uint32_t k, pitch, k_stages;
    uint32_t columns, block_columns; /* padded to 16 */
};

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

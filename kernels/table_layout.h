/* Where a table's rows lie, on the CPU and the GPU alike. It grows by *pieces* of a fixed number of slots,
 * and a piece of zeros is empty. Each piece has a second allocation for the screen's int8 copy, which each
 * device lays out in its own way. */
#ifndef KERNELS_TABLE_LAYOUT_H
#define KERNELS_TABLE_LAYOUT_H

#include <stddef.h>

#include "kernels/filter.h"
#include "kernels/score.h"

enum { TABLE_PIECES_MAX = 1 << 16, TABLE_PIECE_BYTES = 9 << 20 };

struct table_piece {
    char *rows, *copy;
};

struct table_layout {
    enum metric metric;
    enum value_type type;
    uint32_t dim, attribute_count;
    uint32_t pitch;       /* values in a row: dim, padded with zeros to a multiple of SCORE_SUMS */
    uint32_t row_bytes;   /* of those */
    uint32_t piece_shift; /* a piece has 2^this slots, at least 128 */
    /* Offsets in a piece, which starts with the vectors. There is a column of keys and a bitmap for each
     * attribute, and then for the id, whose bitmap says which slots hold rows. */
    uint32_t keys_at, factors_at, bitmaps_at, piece_bytes;
};

static inline struct table_layout table_layout_of(enum metric metric, enum value_type type, uint32_t dim,
                                                  uint32_t attribute_count) {
    struct table_layout layout = {metric, type, dim, attribute_count, 0, 0, 16, 0, 0, 0, 0};
    uint32_t columns = attribute_count + 1;
    layout.pitch = (dim + SCORE_SUMS - 1) / SCORE_SUMS * SCORE_SUMS;
    layout.row_bytes = layout.pitch * (type == VALUES_F32 ? 4 : 2);
    while ((uint64_t)(layout.row_bytes + 9 * columns + 4) << layout.piece_shift > TABLE_PIECE_BYTES)
        layout.piece_shift--;
    layout.keys_at = layout.row_bytes << layout.piece_shift;
    layout.factors_at = layout.keys_at + (8 * columns << layout.piece_shift);
    layout.bitmaps_at = layout.factors_at + (4U << layout.piece_shift);
    layout.piece_bytes = layout.bitmaps_at + (columns << layout.piece_shift) / 8;
    return layout;
}

/* A slot, as its piece's memory and its number there. */
struct table_place {
    char *rows;
    uint32_t index;
};

NUMERICS struct table_place table_place_of(const struct table_layout *layout,
                                           const struct table_piece *pieces, uint32_t slot) {
    struct table_place place = {pieces[slot >> layout->piece_shift].rows,
                                slot & ((1U << layout->piece_shift) - 1)};
    return place;
}

NUMERICS char *table_vector(const struct table_layout *layout, struct table_place place) {
    return place.rows + (size_t)place.index * layout->row_bytes;
}

/* See score_row_factor. */
NUMERICS float *table_factor(const struct table_layout *layout, struct table_place place) {
    return (float *)(place.rows + layout->factors_at) + place.index;
}

/* Here and below, `column` is an attribute's number or FILTER_ID. */
NUMERICS size_t table_cell(const struct table_layout *layout, struct table_place place, uint32_t column) {
    return ((size_t)(column == FILTER_ID ? layout->attribute_count : column) << layout->piece_shift) +
           place.index;
}

NUMERICS int64_t *table_key(const struct table_layout *layout, struct table_place place, uint32_t column) {
    return (int64_t *)(place.rows + layout->keys_at) + table_cell(layout, place, column);
}

/* The word whose bit `place.index` % 32 says that the key is not NULL. */
NUMERICS uint32_t *table_bits(const struct table_layout *layout, struct table_place place, uint32_t column) {
    return (uint32_t *)(place.rows + layout->bitmaps_at) + table_cell(layout, place, column) / 32;
}

NUMERICS bool table_holds_row(const struct table_layout *layout, struct table_place place) {
    return *table_bits(layout, place, FILTER_ID) >> place.index % 32 & 1;
}

#endif

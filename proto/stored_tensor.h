/* An array of numbers in a file, and how its values become f32. Any thread; does no I/O. */
#ifndef PROTO_STORED_TENSOR_H
#define PROTO_STORED_TENSOR_H

#include "proto/dtype.h"

/* ELEMENT_VOID16 is how numpy saves bf16: two bytes of a type that the file does not name. */
enum element {
    ELEMENT_F16,
    ELEMENT_BF16,
    ELEMENT_F32,
    ELEMENT_F64,
    ELEMENT_VOID16,
    ELEMENT_I8,
    ELEMENT_I16,
    ELEMENT_I32,
    ELEMENT_I64,
    ELEMENT_U8,
    ELEMENT_U16,
    ELEMENT_U32,
    ELEMENT_U64,
    ELEMENT_COUNT
};

const char *element_name(enum element element);
size_t element_bytes(enum element element);
/* The protocol's type with the same bits, or DTYPE_NONE. */
enum dtype element_dtype(enum element element);
enum element element_of_dtype(enum dtype dtype);

enum { TENSOR_RANK_MAX = 8, TENSOR_SHAPE_TEXT_BYTES = TENSOR_RANK_MAX * 21 + 3 };

struct stored_tensor {
    enum element element;
    bool big_endian;
    bool fortran_order; /* the first index varies fastest */
    uint32_t rank;
    uint64_t shape[TENSOR_RANK_MAX];
    uint64_t data_offset, data_bytes; /* within the file */
};

/* Sets `data_bytes` from the shape. False if that overflows. */
MUST_CHECK bool stored_tensor_measure(struct stored_tensor *tensor);

/* Writes the shape as "[2,3]", and returns `text`. */
const char *stored_tensor_shape_text(const struct stored_tensor *tensor, char text[TENSOR_SHAPE_TEXT_BYTES]);

/* One value; `from` need not be aligned. ELEMENT_VOID16 is read as bf16. */
double stored_tensor_value(const struct stored_tensor *tensor, const void *from);

/* Converts `count` values to f32, rounding to nearest even. */
void stored_tensor_widen(const struct stored_tensor *tensor, const void *from, float *to, size_t count);

struct rounding_loss {
    double largest; /* magnitude in the row */
    double share;   /* the length of the rounding errors, over the row's */
};

/* Whether `rounded`, a row's `count` finite values as `dtype` holds them, has lost over 16 times what that
 * type's rounding ordinarily does, as happens only when all of the row is tiny. If so, fills `loss`. */
bool stored_tensor_row_is_ruined(const struct stored_tensor *tensor, const void *row, enum dtype dtype,
                                 const void *rounded, size_t count, struct rounding_loss *loss);

#endif

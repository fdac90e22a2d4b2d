#include "proto/stored_tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    size_t bytes;
    enum dtype dtype;
} elements[ELEMENT_COUNT] = {
    [ELEMENT_F16] = {"f16", 2, DTYPE_F16},     [ELEMENT_BF16] = {"bf16", 2, DTYPE_BF16},
    [ELEMENT_F32] = {"f32", 4, DTYPE_F32},     [ELEMENT_F64] = {"f64", 8, DTYPE_NONE},
    [ELEMENT_VOID16] = {"V2", 2, DTYPE_NONE},  [ELEMENT_I8] = {"int8", 1, DTYPE_NONE},
    [ELEMENT_I16] = {"int16", 2, DTYPE_NONE},  [ELEMENT_I32] = {"int32", 4, DTYPE_NONE},
    [ELEMENT_I64] = {"int64", 8, DTYPE_NONE},  [ELEMENT_U8] = {"uint8", 1, DTYPE_NONE},
    [ELEMENT_U16] = {"uint16", 2, DTYPE_NONE}, [ELEMENT_U32] = {"uint32", 4, DTYPE_NONE},
    [ELEMENT_U64] = {"uint64", 8, DTYPE_NONE},
};

const char *element_name(enum element element) {
    return elements[element].name;
}

size_t element_bytes(enum element element) {
    return elements[element].bytes;
}

enum dtype element_dtype(enum element element) {
    return elements[element].dtype;
}

enum element element_of_dtype(enum dtype dtype) {
    if (dtype == DTYPE_F32)
        return ELEMENT_F32;
    return dtype == DTYPE_BF16 ? ELEMENT_BF16 : ELEMENT_F16;
}

bool stored_tensor_measure(struct stored_tensor *tensor) {
    tensor->data_bytes = element_bytes(tensor->element);
    for (uint32_t i = 0; i < tensor->rank; i++) {
        if (__builtin_mul_overflow(tensor->data_bytes, tensor->shape[i], &tensor->data_bytes))
            return false;
    }
    return true;
}

const char *stored_tensor_shape_text(const struct stored_tensor *tensor, char text[TENSOR_SHAPE_TEXT_BYTES]) {
    size_t used = 0;
    text[used++] = '[';
    for (uint32_t i = 0; i < tensor->rank; i++)
        used += (size_t)snprintf(text + used, TENSOR_SHAPE_TEXT_BYTES - used, "%s%" PRIu64, i ? "," : "",
                                 tensor->shape[i]);
    memcpy(text + used, "]", 2);
    return text;
}

double stored_tensor_value(const struct stored_tensor *tensor, const void *from) {
    union {
        uint64_t u64;
        int64_t i64;
        int32_t i32;
        int16_t i16;
        int8_t i8;
        double f64;
    } value = {0};
    size_t bytes = element_bytes(tensor->element);
    memcpy(&value, from, bytes);
    if (tensor->big_endian)
        value.u64 = __builtin_bswap64(value.u64) >> (64 - 8 * bytes);

    float widened = 0;
    switch (tensor->element) {
    case ELEMENT_F16:
    case ELEMENT_BF16:
    case ELEMENT_F32: dtype_widen(element_dtype(tensor->element), &value, &widened, 1); return widened;
    case ELEMENT_VOID16: dtype_widen(DTYPE_BF16, &value, &widened, 1); return widened;
    case ELEMENT_F64: return value.f64;
    case ELEMENT_I8: return value.i8;
    case ELEMENT_I16: return value.i16;
    case ELEMENT_I32: return value.i32;
    case ELEMENT_I64: return (double)value.i64;
    default: return (double)value.u64;
    }
}

void stored_tensor_widen(const struct stored_tensor *tensor, const void *from, float *to, size_t count) {
    enum dtype dtype = element_dtype(tensor->element);
    if (dtype != DTYPE_NONE && !tensor->big_endian) {
        dtype_widen(dtype, from, to, count);
        return;
    }
    size_t bytes = element_bytes(tensor->element);
    for (size_t i = 0; i < count; i++)
        to[i] = (float)stored_tensor_value(tensor, (const char *)from + i * bytes);
}

bool stored_tensor_row_is_ruined(const struct stored_tensor *tensor, const void *row, enum dtype dtype,
                                 const void *rounded, size_t count, struct rounding_loss *loss) {
    /* One value of 64 times the least normal number outweighs the errors of 2^18 subnormal ones. */
    double safe = 64 * (dtype == DTYPE_F16 ? 0x1p-14 : 0x1p-126);
    double roundoff = dtype == DTYPE_F16 ? 0x1p-11 : dtype == DTYPE_BF16 ? 0x1p-8 : 0x1p-24;
    size_t bytes = element_bytes(tensor->element);
    double largest = 0;
    for (size_t i = 0; i < count && largest < safe; i++)
        largest = fmax(largest, fabs(stored_tensor_value(tensor, (const char *)row + i * bytes)));
    if (largest == 0 || largest >= safe)
        return false;

    double squares = 0;
    double errors = 0;
    for (size_t i = 0; i < count; i++) {
        float held = 0;
        dtype_widen(dtype, (const char *)rounded + i * dtype_bytes(dtype), &held, 1);
        double value = stored_tensor_value(tensor, (const char *)row + i * bytes) / largest;
        double error = value - held / largest;
        squares += value * value;
        errors += error * error;
    }
    *loss = (struct rounding_loss){largest, sqrt(errors / squares)};
    return loss->share > 16 * roundoff;
}

#include "proto/vector_value.h"

#include <float.h>
#include <math.h>

/* Fractions may be rounded, but a whole number may be a count or
 * an id. Infinities are let through: a bias of minus infinity masks a column. */
const char *vector_value_fault(double value, enum element element) {
    float rounded = (float)value;
    bool is_integer = element > ELEMENT_VOID16;
    if (isnan(value) || (isfinite(value) && isinf(rounded)))
        return "is no f32 number; repair it";
    if (rounded != value && fabs(value) < FLT_MIN)
        return "is too small for f32; scale it up, or make it 0";
    if (fabs(value) >= 0x1p53 ? is_integer : rounded != value && value == floor(value))
        return "is a whole number that f32 cannot hold; if rounding it is fine, save the vector as f32";
    return NULL;
}

#include "proto/wide_row.h"

#include <math.h>

int wide_row_narrow(const double *from, float *to, size_t count) {
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        if (isfinite(from[i]) && fabs(from[i]) > largest)
            largest = fabs(from[i]);
    }
    int exponent = 0;
    if (largest < 0x1p-100 || isinf((float)largest))
        (void)frexp(largest, &exponent);
    for (size_t i = 0; i < count; i++)
        to[i] = (float)(exponent == 0 ? from[i] : ldexp(from[i], -exponent));
    return exponent;
}

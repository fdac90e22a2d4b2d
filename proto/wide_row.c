#include "proto/wide_row.h"

#include <math.h>

static int narrow(const double *from, float *to, size_t count, double least, double past_greatest) {
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        if (fabs(from[i]) > largest && isfinite(from[i]))
            largest = fabs(from[i]);
    }
    int exponent = 0;
    if (largest < least || largest >= past_greatest)
        (void)frexp(largest, &exponent);
    for (size_t i = 0; i < count; i++)
        to[i] = (float)(exponent == 0 ? from[i] : ldexp(from[i], -exponent));
    return exponent;
}

int wide_row_narrow(const double *from, float *to, size_t count) {
    return narrow(from, to, count, 0x1p-100, 0x1.ffffffp127); /* the least that rounds to infinity */
}

int wide_row_scale(const double *from, float *to, size_t count) {
    return narrow(from, to, count, 0x1p-32, 0x1p32);
}

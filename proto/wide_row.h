/* Rows of f64, which the protocol does not carry, on their way to f32. Any thread. */
#ifndef PROTO_WIDE_ROW_H
#define PROTO_WIDE_ROW_H

#include <stddef.h>

/* Rounds a row to f32, and returns the exponent e for which `from` is `to` × 2^e. That is 0, and the rounding
 * plain, if the largest finite magnitude is 0 or lies from 2^-100 up to f32's greatest value. Otherwise the
 * row is scaled so that this magnitude lies in [0.5, 1). */
int wide_row_narrow(const double *from, float *to, size_t count);

/* The same for a row whose results are scaled back in f64. They too must fit f32 on the way, so the rounding
 * is plain only from 2^-32 up to 2^32. */
int wide_row_scale(const double *from, float *to, size_t count);

#endif

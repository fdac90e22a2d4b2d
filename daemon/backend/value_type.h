/* The kernels' name for a dtype; they include nothing of the protocol. */
#ifndef DAEMON_BACKEND_VALUE_TYPE_H
#define DAEMON_BACKEND_VALUE_TYPE_H

#include "kernels/numerics.h"
#include "proto/dtype.h"

static inline enum value_type value_type_of(enum dtype dtype) {
    return dtype == DTYPE_F32 ? VALUES_F32 : dtype == DTYPE_BF16 ? VALUES_BF16 : VALUES_F16;
}

#endif

/* The rule for the values of an epilogue's vectors, which are held in f32. Any thread. */
#ifndef PROTO_VECTOR_VALUE_H
#define PROTO_VECTOR_VALUE_H

#include "proto/stored_tensor.h"

/* Why f32 cannot stand for a value that was stored as `element`, to follow "which"; or NULL if it can. */
const char *vector_value_fault(double value, enum element element);

#endif

/* What a reader of weights relies on once a file's header has been accepted. */
#ifndef TESTS_FUZZ_TENSOR_CHECK_H
#define TESTS_FUZZ_TENSOR_CHECK_H

#include "proto/stored_tensor.h"
#include "tests/fuzz/fuzz.h"

static inline void require_tensor_in_file(const struct stored_tensor *tensor, const uint8_t *file,
                                          size_t size) {
    REQUIRE(tensor->rank <= TENSOR_RANK_MAX && tensor->element < ELEMENT_COUNT);
    REQUIRE(tensor->data_offset <= size && tensor->data_bytes <= size - tensor->data_offset);
    double count = 1;
    for (uint32_t axis = 0; axis < tensor->rank; axis++)
        count *= (double)tensor->shape[axis];
    REQUIRE(count * (double)element_bytes(tensor->element) == (double)tensor->data_bytes);
    float *values = calloc((size_t)count + 1, sizeof *values);
    REQUIRE(values != NULL);
    stored_tensor_widen(tensor, file + tensor->data_offset, values, (size_t)count);
    free(values);
}

#endif

/* The input is an .npy file. The header written for what was read must read back as the same array. */
#include "proto/npy.h"
#include "tests/fuzz/tensor_check.h"

static void require_round_trip(const struct stored_tensor *tensor) {
    struct stored_tensor plain = *tensor;
    plain.big_endian = plain.fortran_order = false;
    char header[NPY_WRITTEN_HEADER_BYTES];
    size_t length = npy_format_header(&plain, header);
    struct stored_tensor again;
    struct error error;
    REQUIRE(npy_parse(header, length, length + plain.data_bytes, &again, &error));
    REQUIRE(again.element == plain.element && again.rank == plain.rank && again.data_offset == length);
    REQUIRE(memcmp(again.shape, plain.shape, plain.rank * sizeof *plain.shape) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct stored_tensor tensor;
    struct error error = {0};
    if (!npy_parse(data, size, size, &tensor, &error)) {
        fuzz_require_explained(&error);
        return 0;
    }
    require_tensor_in_file(&tensor, data, size);
    require_round_trip(&tensor);
    return 0;
}

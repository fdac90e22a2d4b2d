/* The input is a safetensors file, or the JSON index of a sharded model. */
#include "proto/safetensors.h"
#include "tests/fuzz/tensor_check.h"

static const char *const NAMES[] = {NULL, "w", "bias"};

static void read_index(const json_t *index) {
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        const char *shard = NULL;
        struct error error = {0};
        if (safetensors_find_shard(index, NAMES[i], &shard, &error))
            REQUIRE(shard != NULL);
        else
            fuzz_require_explained(&error);
    }
}

static void find_tensors(const struct safetensors *file, const uint8_t *data, size_t size) {
    for (size_t i = 0; i < 2 * COUNT_OF(NAMES); i++) {
        struct stored_tensor tensor;
        struct error error = {0};
        if (safetensors_find(file, NAMES[i / 2], 1 + i % 2, &tensor, &error))
            require_tensor_in_file(&tensor, data, size);
        else
            fuzz_require_explained(&error);
    }
}

static void read_file(const uint8_t *data, size_t size) {
    size_t header_bytes = 0;
    struct safetensors file;
    struct error error = {0};
    if (!safetensors_header_bytes(data, size, size, &header_bytes, &error) ||
        !safetensors_parse(data, header_bytes, size, &file, &error)) {
        fuzz_require_explained(&error);
        return;
    }
    REQUIRE(header_bytes <= size);
    find_tensors(&file, data, size);
    safetensors_free(&file);
}

/* A mutation seldom keeps the length in front true, so JSON is also tried behind a true one. */
static void read_as_header(const uint8_t *data, size_t size) {
    enum { DATA_BYTES = 64 };
    uint64_t length = size;
    uint8_t *file = calloc(1, sizeof length + size + DATA_BYTES);
    REQUIRE(file != NULL);
    memcpy(file, &length, sizeof length);
    memcpy(file + sizeof length, data, size);
    read_file(file, sizeof length + size + DATA_BYTES);
    free(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    read_file(data, size);
    json_t *json = json_loadb((const char *)data, size, 0, NULL);
    if (json_is_object(json)) {
        read_index(json);
        read_as_header(data, size);
    }
    json_decref(json);
    return 0;
}

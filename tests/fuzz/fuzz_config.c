/* The input is a config file. */
#include "daemon/support/config.h"
#include "tests/fuzz/fuzz.h"

static void require_usable(const struct config *config, const struct matrix_entry *entry) {
    REQUIRE(entry->name[0] != '\0' && config_find_matrix(config, entry->name) == entry);
    REQUIRE(entry->vector_count <= MATRIX_VECTORS_MAX);
    REQUIRE(entry->label == NULL || strlen(entry->label) <= MATRIX_LABEL_MAX);
    REQUIRE(entry->random_n <= MATRIX_N_MAX && entry->random_k <= MATRIX_K_MAX);
    struct matrix_entry copy;
    struct error error;
    REQUIRE(matrix_entry_copy(entry, &copy, &error));
    REQUIRE(matrix_entry_equal_but_for_label(entry, &copy));
    matrix_entry_free(&copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct config config;
    struct error error = {0};
    if (!config_parse("folder/matmuld.json", data, size, &config, &error)) {
        fuzz_require_explained(&error);
        return 0;
    }
    for (size_t i = 0; i < config.matrix_count; i++)
        require_usable(&config, &config.matrices[i]);
    config_free(&config);
    return 0;
}

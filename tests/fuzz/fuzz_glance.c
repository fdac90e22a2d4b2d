/* The input is the start of an HTTP connection, as it is glanced at in a storm. */
#include "daemon/front/http/shed.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char start[] = "POST /v2/models/w/";
    struct shed shed = {0};
    shed_learn(&shed, "/v2/models/", "w", 1.5, 0);
    struct shed_guess guess;
    if (!shed_glance(&shed, (const char *)data, size, 1, &guess))
        return 0;
    REQUIRE(size > strlen(start) && memcmp(data, start, strlen(start)) == 0);
    REQUIRE(strcmp(guess.matrix, "w") == 0);
    REQUIRE(guess.request_bytes > DISCARD_LEAST_BYTES && guess.request_bytes < 1ULL << 40);
    REQUIRE(guess.memory_bytes > DISCARD_LEAST_BYTES && guess.memory_bytes < 1ULL << 41);
    return 0;
}

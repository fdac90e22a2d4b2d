/* The input is the start of an HTTP connection, as it is glanced at before libmicrohttpd reads it. */
#include "daemon/front/http/glance.h"
#include "proto/arithmetic.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct glance glance;
    size = least(size, sizeof glance.text);
    memset(glance.text, '9', sizeof glance.text);
    memcpy(glance.text, data, size);
    if (!glance_read(&glance, size))
        return 0;
    REQUIRE(glance.head_bytes > 9 && glance.head_bytes <= size && memcmp(data, "POST ", 5) == 0);
    REQUIRE(memmem(data, size, "\r\n\r\n", 4) == data + glance.head_bytes - 4);
    REQUIRE(strlen(glance.text) < glance.head_bytes);
    REQUIRE(glance.body_bytes < 1ULL << 40);
    return 0;
}

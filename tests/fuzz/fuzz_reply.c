/* The input is a reply's line, as libmatmuld picks it apart. Every value lies inside it, and every walk ends.
 */
#include "clients/c/scan.c" // NOLINT(bugprone-suspicious-include): the library exports none of it
#include "tests/fuzz/fuzz.h"

static void walk(struct scan value, struct scan line, int depth) {
    if (!scan_found(value) || depth == 0)
        return;
    REQUIRE(line.at <= value.at && value.at < value.end && value.end <= line.end);
    char text[9];
    uint64_t count;
    scan_text(value, text, sizeof text);
    REQUIRE(strlen(text) < sizeof text);
    REQUIRE(!scan_count(value, &count) || text[0] == '\0');
    walk(scan_member(value, "ok"), line, depth - 1);
    for (struct scan element = scan_next(&value); scan_found(element); element = scan_next(&value))
        walk(element, line, depth - 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct scan line = {(const char *)data, (const char *)data + size};
    walk(line, line, 4);
    return 0;
}

#include "proto/product.h"

#include <stdlib.h>
#include <string.h>

static const char hex_digits[] = "0123456789abcdef";
static const char *const names[REDUCE_COUNT] = {"none", "sum", "min", "max", "nanmin", "nanmax", "logsumexp"};

const char *reduce_name(enum reduce reduce) {
    return (unsigned)reduce < REDUCE_COUNT ? names[reduce] : "unknown";
}

bool reduce_parse(const char *name, enum reduce *reduce) {
    for (int i = REDUCE_SUM; i < REDUCE_COUNT; i++) {
        if (strcmp(name, names[i]) == 0) {
            *reduce = (enum reduce)i;
            return true;
        }
    }
    return false;
}

const char *version_format(uint64_t version, char text[VERSION_DIGITS + 1]) {
    for (int i = VERSION_DIGITS - 1; i >= 0; i--, version >>= 4)
        text[i] = hex_digits[version & 15];
    text[VERSION_DIGITS] = '\0';
    return text;
}

bool version_parse(const char *text, uint64_t *version) {
    if (strlen(text) != VERSION_DIGITS || strspn(text, hex_digits) != VERSION_DIGITS)
        return false;
    *version = strtoull(text, NULL, 16);
    return true;
}

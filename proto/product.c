#include "proto/product.h"

#include <string.h>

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

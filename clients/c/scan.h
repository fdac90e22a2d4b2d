/* Picks fields out of a reply's JSON where it lies. A general parser would allocate for every product, and
 * give the library its only dependency. Malformed text is never read past its end. Any thread. */
#ifndef CLIENTS_C_SCAN_H
#define CLIENTS_C_SCAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "proto/attributes.h"

/* The text of one value. It is empty for one that is absent, which every function here takes. */
struct scan {
    const char *at, *end;
};

static inline bool scan_found(struct scan value) {
    return value.at != value.end;
}

/* Keys are compared as written, without resolving escapes. */
struct scan scan_member(struct scan object, const char *key);

/* Takes the first element off `array`, which is then fit only for this call. Empty after the last. */
struct scan scan_next(struct scan *array);
/* The same for an object's first value, which also gives its key. */
struct scan scan_next_member(struct scan *object, struct scan *name);

/* Whether the value is written exactly so, quotes included. */
static inline bool scan_is(struct scan value, const char *text) {
    size_t length = strlen(text);
    return scan_found(value) && (size_t)(value.end - value.at) == length &&
           memcmp(value.at, text, length) == 0;
}

MUST_CHECK bool scan_count(struct scan value, uint64_t *count);

/* Decodes a string, cut between characters to fit `capacity` with its NUL. Anything else gives "". */
void scan_text(struct scan value, char *text, size_t capacity);

#endif

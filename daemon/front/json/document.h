/* A client's JSON, parsed by jansson into an arena that is charged to the budget as it grows. The values are
 * read-only and end with the document: never json_decref, copy or keep one. Any one thread at a time. */
#ifndef DAEMON_FRONT_JSON_DOCUMENT_H
#define DAEMON_FRONT_JSON_DOCUMENT_H

#include <jansson.h>
#include <stdalign.h>

#include "daemon/front/memory/budget.h"

enum {
    DOCUMENT_GROWTH = 80,        /* parsed JSON can take this many times its text */
    DOCUMENT_LOOP_BYTES = 4096,  /* longer text is parsed off the loop thread */
    DOCUMENT_INLINE_BYTES = 8192 /* enough for any ordinary header, which so costs no allocation */
};

struct document {
    const json_t *root;
    /* Some integer did not fit 64 bits, so all of them were read as reals. */
    bool integers_are_reals;

    struct budget *budget;
    struct document_block *blocks;
    char *unused;
    size_t unused_bytes, charged_bytes;
    alignas(max_align_t) char inline_block[DOCUMENT_INLINE_BYTES];
};

/* Fails with STATUS_BAD_FRAME unless `text` is one JSON object with no NUL and no repeated key, or as
 * budget_take does. Release the document either way. */
MUST_CHECK bool document_parse(struct document *document, const char *text, size_t bytes,
                               struct budget *budget, struct error *error);
void document_release(struct document *document);

#endif

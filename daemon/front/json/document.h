/* A client's JSON, parsed by jansson into an arena. The values are read-only and end with the document: never
 * json_decref or keep one. Any one thread at a time. */
#ifndef DAEMON_FRONT_JSON_DOCUMENT_H
#define DAEMON_FRONT_JSON_DOCUMENT_H

#include <jansson.h>
#include <stdalign.h>
#include <stdint.h>

#include "proto/status.h"

enum {
    DOCUMENT_SHORT_BYTES = 4096, /* longer text needs a reservation, and is parsed off the loop thread */
    DOCUMENT_INLINE_BYTES = 8192 /* enough for any ordinary header, which so costs no allocation */
};

struct document {
    const json_t *root;
    /* Some integer did not fit 64 bits, so all of them were read as reals. */
    bool integers_are_reals;

    struct document_block *blocks;
    char *unused;
    size_t unused_bytes;
    alignas(max_align_t) char inline_block[DOCUMENT_INLINE_BYTES];
};

/* The most memory that `text` takes once parsed, with 8 bytes more for each value. The bounds of a text's
 * pieces add up to the text's. */
uint64_t document_bound(const char *text, size_t bytes);

/* Fails with STATUS_BAD_FRAME unless `text` is one JSON object with no NUL and no repeated key, or with
 * STATUS_OVERLOADED if the host has no memory. With `bare_words`, NaN, Infinity and -Infinity need no quotes.
 * Release the document either way. */
MUST_CHECK bool document_parse(struct document *document, const char *text, size_t bytes, bool bare_words,
                               struct error *error);
void document_release(struct document *document);

/* A number, "NaN", "Infinity" or "-Infinity". Fails with STATUS_BAD_REQUEST. */
MUST_CHECK bool document_read_number(const json_t *json, double *value, struct error *error);

#endif

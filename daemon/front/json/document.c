#include "daemon/front/json/document.h"

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "proto/frame.h"

enum { BLOCK_BYTES = 128 << 10 };

static const struct {
    const char *name;
    double value;
} words[] = {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}};

struct document_block {
    struct document_block *next;
    alignas(max_align_t) char data[];
};

/* jansson has one allocator for the whole process, so it serves an arena only on a thread that is parsing. */
static _Thread_local struct parse {
    struct document *document;
    jmp_buf *exhausted;
} parse;

/* The sizes of jansson's values, and of its lists and tables, which double and are never freed here. */
uint64_t document_bound(const char *text, size_t bytes) {
    static const uint16_t costs[256] = {[','] = 64, ['['] = 168, ['{'] = 264, [':'] = 128, ['"'] = 24};
    uint64_t bound = 6 * bytes;
    for (size_t i = 0; i < bytes; i++)
        bound += costs[(unsigned char)text[i]];
    return bound;
}

/* jansson's lexer ignores a NULL, and then aborts or reads past its buffer. Leaving it by a jump is safe,
 * because all of its state is on the stack or in the arena. */
static void *add_block(struct document *document, size_t bytes) {
    struct document_block *block = malloc(sizeof *block + bytes);
    if (block == NULL)
        longjmp(*parse.exhausted, 1);
    block->next = document->blocks;
    document->blocks = block;
    return block->data;
}

static void *allocate(size_t bytes) {
    struct document *document = parse.document;
    if (document == NULL)
        return malloc(bytes);
    bytes = (bytes + 7) & ~(size_t)7; /* jansson's widest members are pointers and doubles */
    if (bytes > BLOCK_BYTES / 8)
        return add_block(document, bytes);
    if (bytes > document->unused_bytes) {
        document->unused = add_block(document, BLOCK_BYTES);
        document->unused_bytes = BLOCK_BYTES;
    }
    void *memory = document->unused;
    document->unused += bytes;
    document->unused_bytes -= bytes;
    return memory;
}

static void deallocate(void *memory) {
    if (parse.document == NULL)
        free(memory);
}

/* Before main, so that no thread is inside jansson yet. Its hash seed is made here for the same reason. */
__attribute__((constructor)) static void install_allocator(void) {
    json_set_alloc_funcs(allocate, deallocate);
    json_object_seed(0);
}

struct source {
    const char *at, *end;
    bool in_string, escaped;
};

static size_t bare_word_bytes(const struct source *source) {
    for (size_t i = 0; i < COUNT_OF(words) && !source->in_string; i++) {
        const char *name = words[i].name;
        if (*source->at == name[0] && (size_t)(source->end - source->at) >= strlen(name) &&
            memcmp(source->at, name, strlen(name)) == 0)
            return strlen(name);
    }
    return 0;
}

/* Feeds jansson the text, with quotes around the words that Python writes for values that are not finite. */
static size_t read_quoting_words(void *buffer, size_t capacity, void *context) {
    struct source *source = context;
    char *to = buffer;
    while (source->at < source->end && (size_t)(to - (char *)buffer) + sizeof "\"-Infinity\"" < capacity) {
        size_t word_bytes = bare_word_bytes(source);
        if (word_bytes > 0) {
            to += sprintf(to, "\"%.*s\"", (int)word_bytes, source->at);
            source->at += word_bytes;
            continue;
        }
        char c = *to++ = *source->at++;
        source->in_string ^= c == '"' && !source->escaped;
        source->escaped = source->in_string && !source->escaped && c == '\\';
    }
    return (size_t)(to - (char *)buffer);
}

static bool load(struct document *document, const char *text, size_t bytes, bool bare_words,
                 json_error_t *syntax, struct error *error) {
    jmp_buf exhausted;
    if (setjmp(exhausted) != 0) {
        parse = (struct parse){0};
        return error_set(error, STATUS_OVERLOADED, "the host has no memory to parse this; try again shortly");
    }
    size_t flags = JSON_REJECT_DUPLICATES | JSON_DECODE_ANY |
                   (document->integers_are_reals ? JSON_DECODE_INT_AS_REAL : 0);
    parse = (struct parse){.document = document, .exhausted = &exhausted};
    struct source source = {.at = text, .end = text + bytes};
    document->root = bare_words ? json_load_callback(read_quoting_words, &source, flags, syntax)
                                : json_loadb(text, bytes, flags, syntax);
    parse = (struct parse){0};
    return true;
}

bool document_parse(struct document *document, const char *text, size_t bytes, bool bare_words,
                    struct error *error) {
    document->blocks = NULL;
    document->integers_are_reals = false;
    document_release(document);

    const char *nul = memchr(text, '\0', bytes); /* jansson lets one pass after a number */
    if (nul != NULL)
        return error_set(error, STATUS_BAD_FRAME, "wanted a JSON object, got a NUL at byte %td",
                         nul - text + 1);
    bare_words = bare_words && (memchr(text, 'N', bytes) != NULL || memchr(text, 'I', bytes) != NULL);
    json_error_t syntax = {0};
    if (!load(document, text, bytes, bare_words, &syntax, error))
        return false;
    if (document->root == NULL && json_error_code(&syntax) == json_error_numeric_overflow) {
        document_release(document);
        document->integers_are_reals = true;
        if (!load(document, text, bytes, bare_words, &syntax, error))
            return false;
    }
    if (document->root == NULL)
        return error_set(error, STATUS_BAD_FRAME, "wanted a JSON object; at byte %d: %s", syntax.position,
                         syntax.text);
    if (!json_is_object(document->root))
        return error_set(error, STATUS_BAD_FRAME, "wanted a JSON object, got %s",
                         frame_describe(document->root));
    return true;
}

void document_release(struct document *document) {
    for (struct document_block *block = document->blocks, *next; block != NULL; block = next) {
        next = block->next;
        free(block);
    }
    document->root = NULL;
    document->blocks = NULL;
    document->unused = document->inline_block;
    document->unused_bytes = sizeof document->inline_block;
}

bool document_read_number(const json_t *json, double *value, struct error *error) {
    *value = json_number_value(json);
    for (size_t i = 0; i < COUNT_OF(words) && json_is_string(json); i++) {
        *value = words[i].value;
        if (strcmp(json_string_value(json), words[i].name) == 0)
            return true;
    }
    return json_is_number(json) ||
           error_set(error, STATUS_BAD_REQUEST,
                     "wanted a number, \"NaN\", \"Infinity\" or \"-Infinity\", got %s", frame_describe(json));
}

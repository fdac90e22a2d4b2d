#include "daemon/front/json/document.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "proto/frame.h"

enum { FIRST_BLOCK_BYTES = 16 << 10, LARGEST_STEP_BYTES = 4 << 20 };

struct document_block {
    struct document_block *next;
    alignas(max_align_t) char data[];
};

/* jansson has one allocator for the whole process, so it serves an arena only on a thread that is parsing. */
static _Thread_local struct parse {
    struct document *document;
    struct error *error;
    size_t text_bytes; /* held by the caller meanwhile, in a buffer of up to twice that */
    jmp_buf *refused;
} parse;

static bool add_block(struct document *document, size_t wanted_bytes, struct error *error) {
    size_t bytes = FIRST_BLOCK_BYTES + document->charged_bytes / 2;
    if (bytes > LARGEST_STEP_BYTES)
        bytes = LARGEST_STEP_BYTES;
    if (bytes < sizeof(struct document_block) + wanted_bytes)
        bytes = sizeof(struct document_block) + wanted_bytes;
    if (!budget_could_hold(document->budget, 2 * parse.text_bytes + document->charged_bytes + bytes, error) ||
        !budget_take(document->budget, BUDGET_BUFFERS, bytes, error))
        return false;
    document->charged_bytes += bytes;

    struct document_block *block = malloc(bytes);
    if (block == NULL)
        return budget_host_exhausted(error);
    block->next = document->blocks;
    document->blocks = block;
    document->unused = block->data;
    document->unused_bytes = bytes - sizeof *block;
    return true;
}

static void *allocate(size_t bytes) {
    struct document *document = parse.document;
    if (document == NULL)
        return malloc(bytes);
    bytes = (bytes + 7) & ~(size_t)7; /* jansson's widest members are pointers and doubles */
    /* jansson's lexer ignores a NULL, and then aborts or reads past its buffer. Leaving it by a jump is safe,
     * because all of its state is on the stack or in the arena. */
    if (bytes > document->unused_bytes && !add_block(document, bytes, parse.error))
        longjmp(*parse.refused, 1);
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

static void reset(struct document *document) {
    document->root = NULL;
    document->blocks = NULL;
    document->unused = document->inline_block;
    document->unused_bytes = sizeof document->inline_block;
    document->charged_bytes = 0;
}

/* False if memory was refused. */
static bool load(struct document *document, const char *text, size_t bytes, json_error_t *syntax,
                 struct error *error) {
    jmp_buf refused;
    if (setjmp(refused) != 0) {
        parse = (struct parse){0};
        return false;
    }
    size_t flags = JSON_REJECT_DUPLICATES | JSON_DECODE_ANY |
                   (document->integers_are_reals ? JSON_DECODE_INT_AS_REAL : 0);
    parse = (struct parse){.document = document, .error = error, .text_bytes = bytes, .refused = &refused};
    document->root = json_loadb(text, bytes, flags, syntax);
    parse = (struct parse){0};
    return true;
}

bool document_parse(struct document *document, const char *text, size_t bytes, struct budget *budget,
                    struct error *error) {
    reset(document);
    document->budget = budget;
    document->integers_are_reals = false;

    const char *nul = memchr(text, '\0', bytes); /* jansson lets one pass after a number */
    if (nul != NULL)
        return error_set(error, STATUS_BAD_FRAME, "wanted a JSON object, got a NUL at byte %td",
                         nul - text + 1);

    json_error_t syntax;
    if (!load(document, text, bytes, &syntax, error))
        return false;
    if (document->root == NULL && json_error_code(&syntax) == json_error_numeric_overflow) {
        document_release(document);
        document->integers_are_reals = true;
        if (!load(document, text, bytes, &syntax, error))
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
    if (document->charged_bytes != 0)
        budget_give(document->budget, BUDGET_BUFFERS, document->charged_bytes);
    reset(document);
}

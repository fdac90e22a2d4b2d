/* Since LLVM 15 a pointer is `ptr`, whatever it points to. Here each becomes an i8*, which is cast to the
 * type that a load, store or getelementptr names; what an alloca, a global or a getelementptr gives is cast
 * back. */
#include <stdlib.h>

#include "daemon/epilogue/ir_passes.h"
#include "daemon/epilogue/ir_words.h"
#include "daemon/epilogue/ir_write.h"

enum { SYMBOLS_MAX = 1024, DEPTH_MAX = 16, OUT_BYTES_MAX = 64 << 20 };

#define INNER_FUNCTION "@matmuld.untyped"

/* A global variable or a named type. */
struct symbol {
    struct span name, type, space;
};

struct typing {
    struct builder *out;
    struct symbol symbols[SYMBOLS_MAX];
    size_t symbol_count;
    unsigned casts;
    int depth;
    const char *obstacle;
};

/* Takes "addrspace(N)", or nothing. */
static struct span next_space(struct span *rest) {
    struct span space = {ir_peek(*rest).start, 0};
    if (ir_accept(rest, "addrspace")) {
        ir_next_group(rest);
        space.bytes = (size_t)(rest->start - space.start);
    }
    return space;
}

static struct span next_type(struct span *rest) {
    struct span type = ir_next_group(rest);
    if (span_is(type, "ptr") && next_space(rest).bytes > 0)
        type.bytes = (size_t)(rest->start - type.start);
    return type;
}

static struct span space_of(struct span pointer) {
    ir_next(&pointer);
    return next_space(&pointer);
}

static void note_symbol(struct typing *typing, struct span line) {
    struct symbol symbol = {ir_next(&line), span_of(""), span_of("")};
    if (!ir_accept(&line, "=") || !(span_begins(symbol.name, "@") || span_is(ir_peek(line), "type")))
        return;
    while (ir_peek(line).bytes > 0 && !ir_among(ir_peek(line), "global constant type")) {
        if (span_is(ir_peek(line), "addrspace"))
            symbol.space = next_space(&line);
        else
            ir_next(&line);
    }
    ir_next(&line);
    symbol.type = next_type(&line);
    if (typing->symbol_count == SYMBOLS_MAX)
        typing->obstacle = "more than 1024 globals and types";
    else
        typing->symbols[typing->symbol_count++] = symbol;
}

static const struct symbol *find_symbol(const struct typing *typing, struct span name) {
    for (size_t i = 0; i < typing->symbol_count; i++) {
        if (span_equal(typing->symbols[i].name, name))
            return &typing->symbols[i];
    }
    return NULL;
}

/* The type of an array's elements, or of the member of a struct that `index` ("i32 1") names. */
static struct span member_type(const struct typing *typing, struct span type, struct span index) {
    const struct symbol *named = find_symbol(typing, type);
    if (named)
        type = named->type;
    struct span members = ir_inside(span_begins(type, "<{") ? ir_inside(type) : type);
    if (span_begins(type, "{") || span_begins(type, "<{")) {
        ir_next(&index);
        for (long i = strtol(ir_peek(index).start, NULL, 10); i > 0 && ir_peek(members).bytes > 0; i--)
            ir_next_item(&members);
    } else {
        ir_next(&members);
        ir_accept(&members, "x");
    }
    return next_type(&members);
}

/* The operands of a getelementptr. */
struct address {
    struct span type, base, space, indices, result_type;
};

static struct address read_address(const struct typing *typing, struct span operands) {
    struct address address = {.type = ir_next_item(&operands)};
    address.base = ir_next_item(&operands);
    address.space = space_of(address.base);
    address.indices = operands;
    address.result_type = address.type;
    ir_next_item(&operands);
    while (ir_peek(operands).bytes > 0)
        address.result_type = member_type(typing, address.result_type, ir_next_item(&operands));
    return address;
}

/* Bounds the recursion from here on. */
static void copy(struct typing *typing, struct span rest);

/* Writes `pattern`, with each ~ replaced by the next of `parts`, rewritten. They end with a null one. */
static void fill(struct typing *typing, const char *pattern, const struct span *parts) {
    for (;;) {
        size_t bytes = strcspn(pattern, "~");
        builder_append(typing->out, (struct span){pattern, bytes});
        if (pattern[bytes] == '\0' || !parts->start)
            return;
        copy(typing, *parts++);
        pattern += bytes + 1;
    }
}

#define FILL(typing, pattern, ...) fill(typing, pattern, (const struct span[]){__VA_ARGS__, {0}})

static void copy_word(struct typing *typing, struct span *rest) {
    struct span word = ir_next(rest);
    const struct symbol *global = span_begins(word, "@") ? find_symbol(typing, word) : NULL;
    if (span_is(word, "ptr") && !span_begins(*rest, ":")) {
        struct span space = span_is(ir_peek(*rest), "addrspace") ? next_space(rest) : span_of("");
        FILL(typing, space.bytes > 0 ? "i8 ~*" : "i8*", space);
    } else if (global && !span_is(ir_peek(*rest), "=")) {
        FILL(typing, "bitcast (~ ~* ", global->type, global->space);
        builder_append(typing->out, word);
        FILL(typing, " to i8 ~*)", global->space);
    } else if (span_is(word, "getelementptr")) {
        ir_accept(rest, "inbounds");
        struct address at = read_address(typing, ir_inside(ir_next_group(rest)));
        FILL(typing, "bitcast (~ ~* getelementptr (~, ~ ~* bitcast (~ to ~ ~*),~) to i8 ~*)", at.result_type,
             at.space, at.type, at.type, at.space, at.base, at.type, at.space, at.indices, at.space);
    } else {
        if (ir_among(word, "byval atomicrmw cmpxchg"))
            typing->obstacle = "an atomic operation, or a struct passed by value";
        builder_append(typing->out, span_is(word, IR_FUNCTION) ? span_of(INNER_FUNCTION) : word);
    }
}

static void copy(struct typing *typing, struct span rest) {
    if (++typing->depth > DEPTH_MAX || typing->out->bytes > OUT_BYTES_MAX)
        typing->obstacle = "constants that are nested too deep, or too large";
    while (!typing->obstacle && ir_peek(rest).bytes > 0) {
        ir_copy_space(typing->out, rest);
        copy_word(typing, &rest);
    }
    typing->depth--;
}

/* Casts `pointer` to one to `type`, and gives the number in the cast's name. */
static unsigned write_cast(struct typing *typing, struct span pointer, struct span type) {
    builder_print(typing->out, "  %%_.cast%u = ", ++typing->casts);
    FILL(typing, "bitcast ~ to ~ ~*  ", pointer, type, space_of(pointer));
    return typing->casts;
}

/* `head` is the line up to the operands: a type or a typed value, a pointer, and options. */
static void copy_access(struct typing *typing, struct span head, struct span operands) {
    struct span first = ir_next_item(&operands);
    struct span pointer = ir_next_item(&operands);
    struct span value = first;
    struct span type = next_type(&value);
    unsigned cast = write_cast(typing, pointer, type);
    FILL(typing, "~ ~, ~ ~*", head, first, type, space_of(pointer));
    builder_print(typing->out, " %%_.cast%u%s", cast, ir_peek(operands).bytes > 0 ? "," : "");
    copy(typing, operands);
}

static void copy_address(struct typing *typing, struct span result, struct span operands) {
    const char *bounds = ir_accept(&operands, "inbounds") ? "inbounds " : "";
    struct address at = read_address(typing, operands);
    unsigned cast = write_cast(typing, at.base, at.type);
    builder_print(typing->out, "%%_.at%u = getelementptr %s", cast, bounds);
    FILL(typing, "~, ~ ~*", at.type, at.type, at.space);
    builder_print(typing->out, " %%_.cast%u,", cast);
    FILL(typing, "~  ~ = bitcast ~ ~*", at.indices, result, at.result_type, at.space);
    builder_print(typing->out, " %%_.at%u", cast);
    FILL(typing, " to i8 ~*", at.space);
}

static void copy_alloca(struct typing *typing, struct span result, struct span operands) {
    struct span rest = operands;
    builder_print(typing->out, "  %%_.at%u = alloca", ++typing->casts);
    FILL(typing, "~  ~ = bitcast ~*", operands, result, next_type(&rest));
    builder_print(typing->out, " %%_.at%u to i8*", typing->casts);
}

static void copy_line(struct typing *typing, struct span line) {
    struct span rest = line;
    struct span label = ir_next(&rest);
    if (ir_accept(&rest, ":")) {
        builder_print(typing->out, "%.*s:", SPAN_ARGUMENTS(label));
        line = rest;
    }
    rest = line;
    struct span result = ir_next_result(&rest);
    struct span opcode = ir_next(&rest);
    if (ir_among(opcode, "load store")) {
        ir_accept(&rest, "volatile");
        copy_access(typing, (struct span){line.start, (size_t)(rest.start - line.start)}, rest);
    } else if (span_is(opcode, "getelementptr")) {
        copy_address(typing, result, rest);
    } else if (span_is(opcode, "alloca")) {
        copy_alloca(typing, result, rest);
    } else if (span_begins(line, "define float " IR_FUNCTION "(")) {
        FILL(typing, "define internal~", rest);
    } else {
        copy(typing, line);
    }
}

static bool has_opaque_pointers(struct span module) {
    for (struct span line; ir_next_line(&module, &line);) {
        if (!span_begins(line, "define float " IR_FUNCTION "("))
            continue;
        for (struct span word = ir_next(&line); word.bytes > 0; word = ir_next(&line)) {
            if (span_is(word, "ptr"))
                return true;
        }
    }
    return false;
}

static bool rewrite(struct typing *typing, struct span module, struct error *error) {
    struct span line;
    for (struct span rest = module; ir_next_line(&rest, &line);)
        note_symbol(typing, line);
    for (size_t number = 1; ir_next_line(&module, &line); number++) {
        copy_line(typing, line);
        builder_append(typing->out, span_of("\n"));
        if (typing->obstacle)
            return error_set(error, STATUS_BAD_REQUEST,
                             "epilogue_ir, line %zu: IR with opaque pointers cannot have %s; do without, or "
                             "compile it with clang 14",
                             number, typing->obstacle);
    }
    builder_append(typing->out,
                   span_of("define float " IR_FUNCTION "(float %x, i32 %n, float* %v) alwaysinline {\n"
                           "  %bytes = bitcast float* %v to i8*\n"
                           "  %r = call float " INNER_FUNCTION "(float %x, i32 %n, i8* %bytes)\n"
                           "  ret float %r\n"
                           "}\n"));
    return true;
}

bool ir_type_pointers(struct span module, struct builder *out, struct error *error) {
    if (!has_opaque_pointers(module)) {
        builder_append(out, module);
        return true;
    }
    struct typing *typing = calloc(1, sizeof *typing);
    if (!typing)
        return epilogue_out_of_memory(error);
    typing->out = out;
    bool rewritten = rewrite(typing, module, error);
    free(typing);
    return rewritten;
}

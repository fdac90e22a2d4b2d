#include <ctype.h>

#include "daemon/epilogue/ir_passes.h"
#include "daemon/epilogue/ir_words.h"
#include "daemon/epilogue/ir_write.h"

/* Each of these only informs or licenses the optimiser, so the module means the same without it. */
static const char dropped_words[] =
    /* attributes */
    "noundef immarg nofree nosync willreturn mustprogress nocallback nomerge noprofile hot speculatable "
    "writable dead_on_unwind dead_on_return allocalign allocptr noext nocreateundeforpoison noinline optnone "
    "memory captures range nofpclass initializes elementtype inrange sret comdat "
    /* promises about integers */
    "nuw nsw nusw nneg disjoint samesign "
    /* licences that would make the bits depend on the kernel around the epilogue */
    "fast nnan ninf nsz arcp contract afn reassoc";

/* Of the attributes in a group, all others are dropped. */
static const char kept_attributes[] = "convergent noreturn readnone readonly";

static const char *const dropped_globals[] = {
    "llvm.dbg.", "llvm.lifetime.",     "llvm.assume", "llvm.experimental.noalias.",
    "llvm.used", "llvm.compiler.used",
};

struct downgrade {
    struct builder *out;
    bool name_numbers; /* LLVM 7 cannot read numbered parameters and labels, so %7 becomes %_.7 */
    bool at_entry;     /* the next line opens a function's body */
    unsigned entry_number;
};

static bool is_numbered_local(struct span word) {
    return word.bytes > 1 && word.start[0] == '%' && isdigit((unsigned char)word.start[1]);
}

static bool is_label(struct span line) {
    return ir_next(&line).bytes > 0 && ir_accept(&line, ":");
}

static unsigned count_numbered_parameters(struct span line) {
    unsigned count = 0;
    for (struct span word = ir_next(&line); word.bytes > 0; word = ir_next(&line))
        count += is_numbered_local(word) && ir_among(ir_peek(line), ", )");
    return count;
}

static bool has_explicit_numbers(struct span module) {
    for (struct span line; ir_next_line(&module, &line);) {
        struct span first = ir_peek(line);
        if (is_label(line) ? isdigit((unsigned char)first.start[0])
                           : span_is(first, "define") && count_numbered_parameters(line) > 0)
            return true;
    }
    return false;
}

static struct span first_global(struct span line) {
    struct span word = ir_next(&line);
    while (word.bytes > 0 && !span_begins(word, "@"))
        word = ir_next(&line);
    return ir_global_name(word);
}

/* Numba puts these around the IR that it dumps. */
static bool is_banner(struct span line) {
    return span_begins(line, "-") || span_begins(line, "===") || span_begins(line, "LLVM DUMP");
}

static bool is_dropped_line(struct span line) {
    struct span first = ir_peek(line);
    if (is_banner(line) || span_begins(first, "!") || span_begins(first, "#dbg_") ||
        span_begins(first, "$") || ir_among(first, "target source_filename"))
        return true;
    struct span global = first_global(line);
    for (size_t i = 0; i < COUNT_OF(dropped_globals); i++) {
        if (span_begins(global, dropped_globals[i]))
            return true;
    }
    return false;
}

/* Takes an attribute, a flag or a metadata attachment, with any comma before it. */
static bool take_dropped(struct span *rest) {
    struct span after = *rest;
    bool comma = ir_accept(&after, ",");
    struct span word = ir_next(&after);
    if (span_begins(word, "!")) {
        ir_next(&after);
    } else if (comma ? span_is(word, "comdat") : ir_among(word, dropped_words)) {
        if (span_begins(after, "("))
            ir_next_group(&after);
    } else {
        return false;
    }
    *rest = after;
    return true;
}

static void copy_words(const struct downgrade *pass, struct span rest) {
    while (ir_peek(rest).bytes > 0) {
        if (take_dropped(&rest))
            continue;
        ir_copy_space(pass->out, rest);
        struct span word = ir_next(&rest);
        if (pass->name_numbers && is_numbered_local(word))
            builder_print(pass->out, "%%_.%.*s", (int)word.bytes - 1, word.start + 1);
        else
            builder_append(pass->out, span_is(word, "poison") ? span_of("undef") : word);
    }
}

static void copy_label(const struct downgrade *pass, struct span line) {
    struct span name = ir_next(&line);
    builder_print(pass->out, "%s%.*s", isdigit((unsigned char)name.start[0]) ? "_." : "",
                  SPAN_ARGUMENTS(name));
    copy_words(pass, line);
}

static void copy_attribute_group(const struct downgrade *pass, struct span rest) {
    struct span name = ir_next(&rest);
    builder_print(pass->out, "attributes %.*s = { nounwind", SPAN_ARGUMENTS(name));
    for (struct span word = ir_next(&rest); word.bytes > 0; word = ir_next(&rest)) {
        if (ir_among(word, kept_attributes))
            builder_print(pass->out, " %.*s", SPAN_ARGUMENTS(word));
    }
    builder_print(pass->out, " }");
}

/* libNVVM refuses a function that has an alignment, as every C++ method does. */
static void copy_helper_head(const struct downgrade *pass, struct span line) {
    struct span rest = line;
    while (ir_peek(rest).bytes > 0 && !span_begins(ir_next(&rest), "@"))
        continue;
    ir_next_group(&rest);
    while (ir_peek(rest).bytes > 0 && !span_is(ir_peek(rest), "align") && !span_is(ir_peek(rest), "{"))
        ir_next(&rest);
    copy_words(pass, (struct span){line.start, (size_t)(rest.start - line.start)});
    if (ir_accept(&rest, "align"))
        ir_next(&rest);
    copy_words(pass, rest);
}

/* The epilogue's own function gets a plain head, and is always inlined. */
static void copy_definition(struct downgrade *pass, struct span line) {
    pass->entry_number = count_numbered_parameters(line);
    pass->at_entry = true;
    if (!span_is(first_global(line), IR_FUNCTION_NAME)) {
        copy_helper_head(pass, line);
        return;
    }
    while (!span_begins(ir_next(&line), "@"))
        continue;
    builder_print(pass->out, "define float %s", IR_FUNCTION);
    copy_words(pass, ir_next_group(&line));
    builder_print(pass->out, " alwaysinline ");
    while (ir_peek(line).bytes > 0 && !span_is(ir_peek(line), "{"))
        ir_next(&line);
    copy_words(pass, line);
}

/* LLVM 7 has neither fneg nor freeze. */
static void copy_instruction(const struct downgrade *pass, struct span line) {
    struct span rest = line;
    struct span result = ir_next_result(&rest);
    struct span opcode = ir_next(&rest);
    if (result.bytes == 0 || !ir_among(opcode, "fneg freeze")) {
        copy_words(pass, line);
        return;
    }
    while (take_dropped(&rest))
        continue;
    struct span operand = ir_next_item(&rest);
    copy_words(pass, (struct span){line.start, (size_t)(opcode.start - line.start)});
    if (span_is(opcode, "fneg")) {
        struct span type = ir_next_group(&operand);
        builder_print(pass->out, " fsub %.*s -0.0,", SPAN_ARGUMENTS(type));
    } else {
        builder_print(pass->out, " select i1 true, ");
        copy_words(pass, operand);
        builder_print(pass->out, ", ");
    }
    copy_words(pass, operand);
}

static void copy_line(struct downgrade *pass, struct span line) {
    if (ir_peek(line).bytes == 0)
        return;
    if (pass->at_entry && pass->name_numbers && !is_label(line))
        builder_print(pass->out, "_.%u:", pass->entry_number);
    pass->at_entry = false;

    if (is_label(line))
        copy_label(pass, line);
    else if (span_is(ir_peek(line), "define"))
        copy_definition(pass, line);
    else if (ir_accept(&line, "attributes"))
        copy_attribute_group(pass, line);
    else if (!is_dropped_line(line))
        copy_instruction(pass, line);
}

bool ir_downgrade(struct span module, struct builder *out, struct error *error) {
    (void)error;
    struct downgrade pass = {out, .name_numbers = has_explicit_numbers(module)};
    /* The target takes the place of an opening comment or target. Before anything else it costs a line. */
    ir_write_target(out);
    if (!span_begins(module, ";") && !span_begins(module, "\n") && !span_begins(module, "target") &&
        !is_banner(module))
        builder_append(out, span_of("\n"));
    for (struct span line; ir_next_line(&module, &line);) {
        copy_line(&pass, line);
        builder_append(out, span_of("\n"));
    }
    ir_write_version(out);
    return true;
}

#include "daemon/epilogue/ir_words.h"

#include <ctype.h>

static struct span take(struct span *rest, size_t bytes) {
    struct span taken = {rest->start, bytes};
    rest->start += bytes;
    rest->bytes -= bytes;
    return taken;
}

static struct span take_space(struct span *rest) {
    size_t bytes = 0;
    while (bytes < rest->bytes && isspace((unsigned char)rest->start[bytes]))
        bytes++;
    return take(rest, bytes);
}

static bool is_one_of(char byte, const char *set) {
    return byte != '\0' && strchr(set, byte) != NULL;
}

static bool is_word_byte(char byte) {
    return isalnum((unsigned char)byte) || is_one_of(byte, "$._-+");
}

bool ir_next_line(struct span *rest, struct span *line) {
    if (rest->bytes == 0)
        return false;
    const char *end = memchr(rest->start, '\n', rest->bytes);
    *line = take(rest, end ? (size_t)(end - rest->start) : rest->bytes);
    take(rest, end != NULL);
    return true;
}

struct span ir_next(struct span *rest) {
    take_space(rest);
    if (rest->bytes == 0 || rest->start[0] == ';')
        return (struct span){rest->start, 0};
    size_t bytes = is_one_of(rest->start[0], "%@!#");
    while (bytes < rest->bytes && is_word_byte(rest->start[bytes]))
        bytes++;
    if (bytes <= 1 && bytes < rest->bytes && rest->start[bytes] == '"') {
        const char *end = memchr(rest->start + bytes + 1, '"', rest->bytes - bytes - 1);
        bytes = end ? (size_t)(end + 1 - rest->start) : rest->bytes;
    }
    return take(rest, bytes > 0 ? bytes : 1);
}

struct span ir_peek(struct span rest) {
    return ir_next(&rest);
}

bool ir_accept(struct span *rest, const char *word) {
    if (!span_is(ir_peek(*rest), word))
        return false;
    ir_next(rest);
    return true;
}

struct span ir_next_group(struct span *rest) {
    struct span group = {ir_peek(*rest).start, 0};
    long depth = 0;
    do {
        struct span word = ir_next(rest);
        if (word.bytes == 0)
            break;
        depth += is_one_of(word.start[0], "([{<") - is_one_of(word.start[0], ")]}>");
        group.bytes = (size_t)(rest->start - group.start);
    } while (depth > 0);
    return group;
}

struct span ir_next_item(struct span *rest) {
    struct span item = {ir_peek(*rest).start, 0};
    while (!ir_accept(rest, ",") && ir_peek(*rest).bytes > 0) {
        struct span group = ir_next_group(rest);
        item.bytes = (size_t)(group.start + group.bytes - item.start);
    }
    return item;
}

struct span ir_inside(struct span group) {
    return group.bytes < 2 ? (struct span){group.start, 0} : (struct span){group.start + 1, group.bytes - 2};
}

struct span ir_next_result(struct span *rest) {
    struct span after = *rest;
    struct span name = ir_next(&after);
    if (!span_begins(name, "%") || !ir_accept(&after, "="))
        return (struct span){rest->start, 0};
    *rest = after;
    return name;
}

bool ir_among(struct span word, const char *words) {
    while (*words) {
        size_t bytes = strcspn(words, " ");
        if (span_equal(word, (struct span){words, bytes}))
            return true;
        words += bytes + (words[bytes] == ' ');
    }
    return false;
}

struct span ir_global_name(struct span word) {
    if (!span_begins(word, "@"))
        return (struct span){word.start, 0};
    take(&word, 1);
    return span_begins(word, "\"") ? ir_inside(word) : word;
}

void ir_copy_space(struct builder *out, struct span rest) {
    builder_append(out, take_space(&rest));
}

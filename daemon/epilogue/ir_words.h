/* Reads LLVM's text form a word at a time: enough to rewrite it, and no more. A span serves as the cursor.
 * Whatever is malformed passes through, for libNVVM to report. */
#ifndef DAEMON_EPILOGUE_IR_WORDS_H
#define DAEMON_EPILOGUE_IR_WORDS_H

#include "daemon/epilogue/builder.h"

/* Takes one line, without its end. False once `rest` is empty. */
bool ir_next_line(struct span *rest, struct span *line);

/* Takes a keyword, number, name, string or punctuation mark. Empty at the end of the line, or at a comment.
 */
struct span ir_next(struct span *rest);
struct span ir_peek(struct span rest);
bool ir_accept(struct span *rest, const char *word);

/* Takes a bracketed group, with its brackets, or else one word. */
struct span ir_next_group(struct span *rest);

/* Takes what precedes the next comma outside brackets, and that comma. */
struct span ir_next_item(struct span *rest);

/* A group without its brackets. */
struct span ir_inside(struct span group);

/* Takes "%name =" if the line starts so, and gives the name; else nothing. */
struct span ir_next_result(struct span *rest);

/* Whether `word` is among the space-separated `words`. */
bool ir_among(struct span word, const char *words);

/* The name of a global without its @ and quotes; empty for any other word. */
struct span ir_global_name(struct span word);

/* Appends the blank space that `rest` starts with. */
void ir_copy_space(struct builder *out, struct span rest);

#endif

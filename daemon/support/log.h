/* One line on standard error for each event. Any thread. Control characters and bad UTF-8 are escaped, so a
 * client's text may be logged as it came. While nothing reads standard error, lines are counted and dropped.
 */
#ifndef DAEMON_SUPPORT_LOG_H
#define DAEMON_SUPPORT_LOG_H

#include "proto/attributes.h"

/* The numbers are the journal's priorities. */
enum log_level { LEVEL_ERROR = 3, LEVEL_WARNING = 4, LEVEL_INFO = 6, LEVEL_DEBUG = 7 };

/* Errors and warnings with the same `format` are cut to LOG_BURST lines in LOG_WINDOW_S seconds. */
enum { LOG_BURST = 10, LOG_WINDOW_S = 10 };

PRINTF_LIKE(2) void log_line(enum log_level level, const char *format, ...);

/* Drops lines less urgent than `level`, which starts as LEVEL_INFO. */
void log_set_level(enum log_level level);

/* The message with which the process ends. No level or rate drops it, and on a terminal or in a file it keeps
 * its line breaks, so that a caret stays under its column. */
void log_last(const char *message);

/* Copies `text` as one line of valid UTF-8, cut to fit `capacity` with its NUL. Returns the length. */
size_t log_escape(const char *text, char *escaped, size_t capacity);

#endif

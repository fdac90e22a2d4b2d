/* One line on standard error for each event. Any thread. Control characters and bad UTF-8 are escaped, so a
 * client's text may be logged as it came. */
#ifndef DAEMON_SUPPORT_LOG_H
#define DAEMON_SUPPORT_LOG_H

#include "proto/attributes.h"

/* The numbers are the journal's priorities. */
enum log_level { LEVEL_ERROR = 3, LEVEL_WARNING = 4, LEVEL_INFO = 6, LEVEL_DEBUG = 7 };

PRINTF_LIKE(2) void log_line(enum log_level level, const char *format, ...);

#endif

#include "daemon/support/log.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/clock.h"
#include "proto/utf8.h"

/* A line fits PIPE_BUF, so that one write keeps it whole among those of other threads. */
enum { LINE_BYTES = 4096, LIMITED_FORMATS = 64, READER_WAIT_MS = 50 };

struct limiter {
    const char *format;
    uint64_t window_ns;
    unsigned lines;
};

static atomic_int threshold = LEVEL_INFO;
static pthread_mutex_t limiters_lock = PTHREAD_MUTEX_INITIALIZER;
static struct limiter limiters[LIMITED_FORMATS];
static pthread_mutex_t output_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long lost_lines; /* since standard error last had room */

void log_set_level(enum log_level level) {
    atomic_store_explicit(&threshold, (int)level, memory_order_relaxed);
}

/* The length of the character at `text`, or 0 if it is malformed or could break or disguise a line. */
static size_t printable_bytes(const char *text) {
    uint32_t code = 0;
    size_t bytes = utf8_decode(text, &code);
    bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    bool breaks_or_reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return control || breaks_or_reorders ? 0 : bytes;
}

size_t log_escape(const char *text, char *escaped, size_t capacity) {
    size_t length = 0;
    for (const char *at = text; *at != '\0';) {
        char piece[5];
        size_t taken = printable_bytes(at);
        size_t given = taken;
        if (taken > 0) {
            memcpy(piece, at, taken);
        } else {
            taken = 1;
            given =
                (size_t)snprintf(piece, sizeof piece, *at == '\n' ? "\\n" : "\\x%02x", (unsigned char)*at);
        }
        if (length + given >= capacity)
            break;
        memcpy(escaped + length, piece, given);
        length += given;
        at += taken;
    }
    escaped[length] = '\0';
    return length;
}

/* JOURNAL_STREAM is inherited by redirected children too, so it has to name this very descriptor. */
static bool writing_to_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (stream == NULL || fstat(STDERR_FILENO, &status) != 0)
        return false;
    char own[48];
    (void)snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(stream, own) == 0;
}

static const char *level_word(enum log_level level) {
    switch (level) {
    case LEVEL_ERROR: return "error: ";
    case LEVEL_WARNING: return "warning: ";
    case LEVEL_DEBUG: return "debug: ";
    default: return "";
    }
}

static size_t write_prefix(enum log_level level, char line[LINE_BYTES]) {
    return (size_t)(writing_to_journal() ? snprintf(line, LINE_BYTES, "<%d>", level)
                                         : snprintf(line, LINE_BYTES, "matmuld: %s", level_word(level)));
}

/* O_NONBLOCK would change the descriptor for every process that shares it, so poll says whether a line fits.
 */
static bool write_if_room(const char *line, size_t length, int wait_ms) {
    struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
    int ready = 0;
    while ((ready = poll(&output, 1, wait_ms)) < 0 && errno == EINTR) {
    }
    while (ready != 0 && write(STDERR_FILENO, line, length) < 0 && errno == EINTR) {
    }
    return ready != 0;
}

static void report_lost_lines(void) {
    char line[LINE_BYTES];
    size_t length = write_prefix(LEVEL_WARNING, line);
    length += (size_t)snprintf(line + length, sizeof line - length,
                               "%lu lines were lost while nothing read standard error\n", lost_lines);
    if (write_if_room(line, length, 0))
        lost_lines = 0;
}

/* Adds `message` to the `length` bytes in `line`. A reader that has stopped is waited for only once. */
static void finish_line(char line[LINE_BYTES], size_t length, const char *message) {
    length += log_escape(message, line + length, LINE_BYTES - length);
    line[length++] = '\n';
    pthread_mutex_lock(&output_lock);
    if (lost_lines > 0)
        report_lost_lines();
    if (lost_lines > 0 || !write_if_room(line, length, READER_WAIT_MS))
        lost_lines++;
    pthread_mutex_unlock(&output_lock);
}

static void write_line(enum log_level level, const char *message) {
    char line[LINE_BYTES];
    finish_line(line, write_prefix(level, line), message);
}

/* Counts a line against its format's window, and returns its number there, from 1. If it opens a new window,
 * `dropped` is how many lines the last one lost. */
static unsigned count_line(const char *format, unsigned *dropped) {
    uint64_t now_ns = clock_now_ns();
    pthread_mutex_lock(&limiters_lock);
    struct limiter *limiter = &limiters[0];
    for (size_t i = 1; i < LIMITED_FORMATS && limiter->format != format; i++)
        if (limiters[i].format == format || limiters[i].window_ns < limiter->window_ns)
            limiter = &limiters[i];
    bool known = limiter->format == format;
    if (!known || now_ns > limiter->window_ns + (uint64_t)LOG_WINDOW_S * 1000000000U) {
        *dropped = known && limiter->lines > LOG_BURST ? limiter->lines - LOG_BURST : 0;
        *limiter = (struct limiter){.format = format, .window_ns = now_ns};
    }
    unsigned number = ++limiter->lines;
    pthread_mutex_unlock(&limiters_lock);
    return number;
}

void log_line(enum log_level level, const char *format, ...) {
    if ((int)level > atomic_load_explicit(&threshold, memory_order_relaxed))
        return;
    unsigned dropped = 0;
    unsigned number = level <= LEVEL_WARNING ? count_line(format, &dropped) : 1;
    if (number > LOG_BURST)
        return;

    int saved_errno = errno;
    char message[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    size_t length = strlen(message);
    if (dropped > 0)
        (void)snprintf(message + length, sizeof message - length, " (%u like this were left out)", dropped);
    else if (number == LOG_BURST)
        (void)snprintf(message + length, sizeof message - length,
                       " (more like this are left out for up to %d s)", LOG_WINDOW_S);
    write_line(level, message);
    errno = saved_errno;
}

void log_last(const char *message) {
    if (writing_to_journal()) {
        write_line(LEVEL_ERROR, message);
        return;
    }
    char text[LINE_BYTES];
    (void)snprintf(text, sizeof text, "%s", message);
    char *rest = text;
    write_line(LEVEL_ERROR, strsep(&rest, "\n"));
    while (rest != NULL) {
        char line[LINE_BYTES] = "  ";
        finish_line(line, strlen(line), strsep(&rest, "\n"));
    }
}

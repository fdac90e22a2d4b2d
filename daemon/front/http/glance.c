#include "daemon/front/http/glance.h"

#include <string.h>
#include <sys/socket.h>

enum { LENGTH_DIGITS_MAX = 12 };

bool glance_starts_with(const struct glance *glance, const char *start) {
    return strncmp(glance->text, start, strlen(start)) == 0;
}

static bool has_few_items(const char *head) {
    size_t count = 0;
    for (const char *at = head; (at = strpbrk(at, "\n&;,")) != NULL; at++)
        count++;
    return count <= GLANCE_ITEMS_MAX;
}

static bool read_length(const char *head, uint64_t *length) {
    static const char field[] = "\r\nContent-Length:";
    const char *digit = strcasestr(head, field);
    if (digit == NULL)
        return false;
    digit += strlen(field);
    digit += strspn(digit, " \t");
    *length = 0;
    for (int count = 0; count < LENGTH_DIGITS_MAX && *digit >= '0' && *digit <= '9'; count++)
        *length = 10 * *length + (uint64_t)(*digit++ - '0');
    return *digit == '\r';
}

bool glance_read(struct glance *glance, size_t bytes) {
    char *end = memmem(glance->text, bytes, "\r\n\r\n", 4);
    if (end == NULL)
        return false;
    glance->head_bytes = (size_t)(end + 4 - glance->text);
    end[2] = '\0';
    return glance_starts_with(glance, "POST ") && has_few_items(glance->text) &&
           read_length(glance->text, &glance->body_bytes);
}

bool glance_peek(struct glance *glance, int fd) {
    ssize_t got = recv(fd, glance->text, sizeof glance->text, MSG_PEEK);
    return got > 0 && glance_read(glance, (size_t)got);
}

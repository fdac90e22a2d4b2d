#include "proto/message.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "proto/arithmetic.h"

enum { LIST_TAIL_BYTES = 32, COMPARED_BYTES = 127 };

void message_list_add(struct message_list *list, const char *format, ...) {
    char item[256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(item, sizeof item, format, arguments);
    va_end(arguments);

    size_t room = sizeof list->text - list->used;
    if (list->left_out > 0 || strlen(item) + LIST_TAIL_BYTES + 2 >= room)
        list->left_out++;
    else
        list->used += (size_t)snprintf(list->text + list->used, room, "%s%s", list->count ? ", " : "", item);
    list->count++;
}

const char *message_list_text(struct message_list *list) {
    if (list->left_out > 0)
        (void)snprintf(list->text + list->used, LIST_TAIL_BYTES, " and %zu more", list->left_out);
    return list->text;
}

/* Levenshtein's distance, ignoring case. */
static size_t distance_between(const char *a, const char *b) {
    size_t a_bytes = strnlen(a, COMPARED_BYTES);
    size_t b_bytes = strnlen(b, COMPARED_BYTES);
    size_t costs[COMPARED_BYTES + 1] = {0};
    for (size_t j = 0; j <= b_bytes; j++)
        costs[j] = j;
    for (size_t i = 0; i < a_bytes; i++) {
        size_t diagonal = costs[0]++;
        for (size_t j = 0; j < b_bytes; j++) {
            size_t replaced = diagonal + (tolower((unsigned char)a[i]) != tolower((unsigned char)b[j]));
            diagonal = costs[j + 1];
            costs[j + 1] = least(replaced, least(costs[j], diagonal) + 1);
        }
    }
    return costs[b_bytes];
}

void nearest_offer(struct nearest *nearest, const char *name) {
    size_t distance = distance_between(nearest->word, name);
    /* A name whose first or last part was left out is near too: "listen" is "http.listen", and "lm_head" is
     * "lm_head.weight". */
    const char *first_dot = strchr(name, '.');
    if (first_dot) {
        size_t stem_bytes = (size_t)(strrchr(name, '.') - name);
        distance = least(distance, distance_between(nearest->word, first_dot + 1) + 1);
        if (strlen(nearest->word) == stem_bytes && strncmp(nearest->word, name, stem_bytes) == 0)
            distance = least(distance, 1);
    }
    if (!nearest->name || distance < nearest->distance) {
        nearest->name = name;
        nearest->distance = distance;
    }
}

#include "daemon/table/dictionary.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* Its address is its key. */
struct string {
    uint32_t references, bytes;
    char text[];
};

static int compare(const void *left, const void *right) {
    const struct string *a = left, *b = right;
    if (a->bytes != b->bytes)
        return a->bytes < b->bytes ? -1 : 1;
    return memcmp(a->text, b->text, a->bytes);
}

int64_t dictionary_hold(struct dictionary *dictionary, const char *text, size_t bytes) {
    struct string *wanted = malloc(sizeof *wanted + bytes);
    if (wanted == NULL)
        return 0;
    *wanted = (struct string){.bytes = (uint32_t)bytes};
    memcpy(wanted->text, text, bytes);
    pthread_mutex_lock(&dictionary->lock);
    struct string **node = tsearch(wanted, &dictionary->root, compare);
    struct string *string = node != NULL ? *node : NULL;
    if (string != NULL)
        string->references++;
    pthread_mutex_unlock(&dictionary->lock);
    if (string != wanted)
        free(wanted);
    return (int64_t)(intptr_t)string;
}

void dictionary_release(struct dictionary *dictionary, int64_t key) {
    struct string *string = (struct string *)(intptr_t)key; /* NOLINT(performance-no-int-to-ptr) */
    if (string == NULL)
        return;
    pthread_mutex_lock(&dictionary->lock);
    if (--string->references == 0) {
        tdelete(string, &dictionary->root, compare);
        free(string);
    }
    pthread_mutex_unlock(&dictionary->lock);
}

void dictionary_clear(struct dictionary *dictionary) {
    tdestroy(dictionary->root, free);
    dictionary->root = NULL;
}

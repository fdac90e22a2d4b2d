/* Gives a table's strings the int64 keys that filters compare. Rows and filters both hold their strings, so a
 * key means one string for as long as anyone has it, whichever of them came first. Any thread. */
#ifndef DAEMON_TABLE_DICTIONARY_H
#define DAEMON_TABLE_DICTIONARY_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

enum { DICTIONARY_ENTRY_BYTES = 64 }; /* beside the text, at most */

/* Starts as `{PTHREAD_MUTEX_INITIALIZER}`. */
struct dictionary {
    pthread_mutex_t lock;
    void *root; /* of a tsearch tree, which never pauses to grow */
};

/* The key, which is 0 only if memory ran out. */
int64_t dictionary_hold(struct dictionary *dictionary, const char *text, size_t bytes);
/* Ignores 0. */
void dictionary_release(struct dictionary *dictionary, int64_t key);
/* Frees every string, held or not. */
void dictionary_clear(struct dictionary *dictionary);

#endif

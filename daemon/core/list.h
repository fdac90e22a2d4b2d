/* An intrusive doubly linked list whose zeroed form is empty. It belongs to one thread. */
#ifndef DAEMON_CORE_LIST_H
#define DAEMON_CORE_LIST_H

#include <stddef.h>

struct list_node {
    struct list_node *previous, *next;
};

struct list {
    struct list_node *first, *last;
};

static inline void list_append(struct list *list, struct list_node *node) {
    *node = (struct list_node){.previous = list->last};
    *(list->last != NULL ? &list->last->next : &list->first) = node;
    list->last = node;
}

static inline void list_prepend(struct list *list, struct list_node *node) {
    *node = (struct list_node){.next = list->first};
    *(list->first != NULL ? &list->first->previous : &list->last) = node;
    list->first = node;
}

static inline void list_remove(struct list *list, struct list_node *node) {
    *(node->previous != NULL ? &node->previous->next : &list->first) = node->next;
    *(node->next != NULL ? &node->next->previous : &list->last) = node->previous;
}

#endif

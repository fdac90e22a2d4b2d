#include "clients/c/table_reply.h"

#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

struct reply_block {
    struct reply_block *next;
    max_align_t data[];
};

void *table_reply_alloc(struct table_reply *reply, size_t bytes) {
    struct reply_block *block = bytes < SIZE_MAX / 4 ? malloc(sizeof *block + bytes) : NULL;
    if (block == NULL)
        return NULL;
    block->next = reply->blocks;
    reply->blocks = block;
    return block->data;
}

void table_reply_clear(struct table_reply *reply) {
    for (struct reply_block *block = reply->blocks, *next; block != NULL; block = next) {
        next = block->next;
        free(block);
    }
    if (reply->has_fd)
        close(reply->fd);
    *reply = (struct table_reply){0};
}

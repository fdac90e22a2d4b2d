/* The memory and the descriptor of a table operation's reply. They belong to one client. */
#ifndef CLIENTS_C_TABLE_REPLY_H
#define CLIENTS_C_TABLE_REPLY_H

#include <stdbool.h>
#include <stddef.h>

/* Starts zeroed. */
struct table_reply {
    char *payload; /* in `blocks` */
    size_t payload_bytes;
    struct reply_block *blocks;
    int fd;
    bool has_fd;
};

/* Memory that lasts until the reply is cleared; NULL if there is none. */
void *table_reply_alloc(struct table_reply *reply, size_t bytes);
void table_reply_clear(struct table_reply *reply);

#endif

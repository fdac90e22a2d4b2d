/* A result written as JSON rows. Any one thread. */
#ifndef DAEMON_FRONT_SOCKET_JSON_ROWS_H
#define DAEMON_FRONT_SOCKET_JSON_ROWS_H

#include "daemon/front/memory/tensor.h"
#include "daemon/front/socket/text.h"

/* The most that the fields below take for this request. */
uint64_t json_rows_bound(const struct request *request);

/* Adds `,"c":[[…],…]`, and with top_k `,"indices":[[…],…]`. */
void json_rows_write(struct text *text, const struct request *request, const struct tensor *c,
                     const struct tensor *indices);

#endif

/* The table operations, as the socket and HTTP both ask for them. `exchange->frame` gives the op, and the
 * table's name as its `matrix`. */
#ifndef DAEMON_FRONT_OPS_TABLE_H
#define DAEMON_FRONT_OPS_TABLE_H

#include "daemon/front/exchange.h"

/* table.c: for create_table and drop_table; for upsert, delete, import and backup; and for the rest. */
extern const struct operation op_table_define, op_table_write, op_table_read;
extern const struct operation op_search; /* search.c */

/* Over HTTP, where the route decides who may ask, the request is all JSON and the reply a whole object. */
extern const struct operation http_table, http_table_list, http_search;

#endif

/* One table operation other than a search, as JSON and a payload. The public calls, the Python package and
 * matmulctl all go through here. docs/protocol.md has the operations. */
#ifndef CLIENTS_C_TABLE_CALL_H
#define CLIENTS_C_TABLE_CALL_H

#include "clients/c/client.h"

struct table_request {
    const char *op;
    const char *table;   /* may be NULL */
    const char *fields;  /* a JSON object of the other fields, or NULL */
    const void *payload; /* NULL for none */
    size_t payload_bytes;
};

/* Leaves the reply in `client->control`, as `reply` and `table`, until the next call. */
MUST_CHECK mmd_status table_call(mmd_client *client, const struct table_request *request);

/* The same in steps. After MMD_INTERRUPTED a send or a wait may be repeated. A send that succeeded needs
 * table_call_end, which is given the last wait's status and returns it. */
MUST_CHECK mmd_status table_call_send(mmd_client *client, const struct table_request *request,
                                      uint64_t deadline_ns);
MUST_CHECK mmd_status table_call_wait(mmd_client *client, uint64_t deadline_ns);
MUST_CHECK mmd_status table_call_end(mmd_client *client, const struct table_request *request,
                                     mmd_status status);

#endif

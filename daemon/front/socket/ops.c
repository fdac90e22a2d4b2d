#include "daemon/front/socket/ops.h"

#include "daemon/front/shm/tenant.h"
#include "daemon/front/socket/connection.h"

static void (*const handlers[OP_COUNT])(struct exchange *, const struct line *) = {
    [OP_INFO] = op_info,    [OP_HEALTH] = op_health, [OP_STATS] = op_stats, [OP_GEMM] = op_gemm,
    [OP_ALLOC] = op_memory, [OP_FREE] = op_memory,   [OP_RING] = op_memory, [OP_RELOAD] = op_load,
    [OP_PUT] = op_load,     [OP_REVERT] = op_load,
};

void ops_dispatch(struct exchange *exchange, const struct line *line) {
    handlers[line->frame.op](exchange, line);
}

struct tenant *ops_tenant(struct exchange *exchange, struct error *error) {
    struct connection *connection = exchange->connection;
    if (connection->tenant == NULL)
        connection->tenant = tenant_open(connection->service);
    if (connection->tenant == NULL)
        budget_host_exhausted(error);
    return connection->tenant;
}

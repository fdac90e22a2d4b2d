/* The protocol's operations. Each is called once it has a valid header, and either answers the exchange or
 * sets its `accept`, with a `payload` tensor for the frame's bytes. The line is gone afterwards. Loop thread
 * only. */
#ifndef DAEMON_FRONT_SOCKET_OPS_H
#define DAEMON_FRONT_SOCKET_OPS_H

#include "daemon/front/shm/region.h"
#include "daemon/front/socket/exchange.h"
#include "daemon/front/socket/line.h"

void ops_dispatch(struct exchange *exchange, const struct line *line);

/* op_status.c */
void op_info(struct exchange *exchange, const struct line *line);
void op_health(struct exchange *exchange, const struct line *line);
void op_stats(struct exchange *exchange, const struct line *line);

/* op_gemm.c */
void op_gemm(struct exchange *exchange, const struct line *line);

/* op_memory.c: alloc, free and ring */
void op_memory(struct exchange *exchange, const struct line *line);

/* op_load.c: reload, put and revert */
void op_load(struct exchange *exchange, const struct line *line);

/* The connection's regions and rings, opened at first use. NULL if memory ran out. */
struct tenant *ops_tenant(struct exchange *exchange, struct error *error);

static inline struct region_range ops_range(struct frame_range range) {
    return (struct region_range){.region = range.region, .offset = range.offset, .size = range.size};
}

#endif

/* The operations of the protocol. */
#ifndef DAEMON_FRONT_OPS_OPS_H
#define DAEMON_FRONT_OPS_OPS_H

#include "daemon/front/exchange.h"

extern const struct operation op_info, op_health, op_stats; /* status.c */
extern const struct operation op_gemm;                      /* gemm.c */
extern const struct operation op_alloc, op_free, op_ring;   /* shm.c */
extern const struct operation op_load;                      /* load.c */

static inline const struct operation *ops_find(enum frame_op op) {
    static const struct operation *const operations[OP_COUNT] = {
        [OP_INFO] = &op_info,   [OP_HEALTH] = &op_health, [OP_STATS] = &op_stats, [OP_GEMM] = &op_gemm,
        [OP_ALLOC] = &op_alloc, [OP_FREE] = &op_free,     [OP_RING] = &op_ring,   [OP_RELOAD] = &op_load,
        [OP_PUT] = &op_load,    [OP_REVERT] = &op_load,
    };
    return operations[op];
}

#endif

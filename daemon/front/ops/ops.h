/* The operations of the protocol. */
#ifndef DAEMON_FRONT_OPS_OPS_H
#define DAEMON_FRONT_OPS_OPS_H

#include "daemon/front/ops/table.h"

extern const struct operation op_info, op_health, op_stats; /* status.c */
extern const struct operation op_gemm;                      /* gemm.c */
extern const struct operation op_alloc, op_free, op_ring;   /* shm.c */
extern const struct operation op_load;                      /* load.c */

static inline const struct operation *ops_find(enum frame_op op) {
    static const struct operation *const operations[OP_COUNT] = {
        [OP_INFO] = &op_info,
        [OP_HEALTH] = &op_health,
        [OP_STATS] = &op_stats,
        [OP_GEMM] = &op_gemm,
        [OP_ALLOC] = &op_alloc,
        [OP_FREE] = &op_free,
        [OP_RING] = &op_ring,
        [OP_RELOAD] = &op_load,
        [OP_PUT] = &op_load,
        [OP_REVERT] = &op_load,
        [OP_SEARCH] = &op_search,
        [OP_CREATE_TABLE] = &op_table_define,
        [OP_DROP_TABLE] = &op_table_define,
        [OP_TABLES] = &op_table_read,
        [OP_UPSERT] = &op_table_write,
        [OP_DELETE] = &op_table_write,
        [OP_GET] = &op_table_read,
        [OP_IDS] = &op_table_read,
        [OP_IMPORT] = &op_table_write,
        [OP_BACKUP] = &op_table_write,
    };
    return operations[op];
}

#endif

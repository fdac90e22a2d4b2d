/* The checked search that health rests on once there are tables: a hidden table of small integers, whose
 * scores are exact, is rewritten and searched with a filter. One thread at a time, which may block. */
#ifndef DAEMON_TABLE_SELF_CHECK_H
#define DAEMON_TABLE_SELF_CHECK_H

#include <semaphore.h>

#include "daemon/table/device_copy.h"

/* Starts zeroed. */
struct self_check {
    struct device_copy copy;
    struct backend_buffer buffer;
    struct request request;
    struct flow flow;
    sem_t done;
    uint32_t round;
};

/* Sets itself up the first time. A wrong answer is STATUS_DEVICE_FAILED. */
MUST_CHECK bool self_check_run(struct self_check *check, struct table_device *device, struct error *error);
void self_check_close(struct self_check *check);

#endif

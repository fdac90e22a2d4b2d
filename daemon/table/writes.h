/* Upserts and deletes. Small ones that wait together share a commit. The table's writer thread only. */
#ifndef DAEMON_TABLE_WRITES_H
#define DAEMON_TABLE_WRITES_H

#include "daemon/table/table.h"

/* `work` is a job's. */
void writes_run(struct table_work *work);

#endif

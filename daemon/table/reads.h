/* The operations get and ids, which read the table's file. Its reader thread only; `work` is a job's. */
#ifndef DAEMON_TABLE_READS_H
#define DAEMON_TABLE_READS_H

#include "daemon/table/table.h"

void reads_get(struct table_work *work);
void reads_ids(struct table_work *work);

#endif

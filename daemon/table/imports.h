/* An import is one write that comes in many requests. They are checked as they come and
 * staged, so that a slow or dead client holds no other writer up. The table's writer thread only. */
#ifndef DAEMON_TABLE_IMPORTS_H
#define DAEMON_TABLE_IMPORTS_H

#include "daemon/table/table.h"

enum { IMPORTS_MAX = 32, IMPORT_IDLE_S = 600 };

/* `work` is the job of an `import`, or of an upsert that names one. */
void imports_run(struct table_work *work);

/* Discards the imports that have been idle for at least `idle_s`. */
void imports_expire(struct table *table, uint64_t idle_s);

#endif

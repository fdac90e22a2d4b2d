#include "daemon/table/job.h"

#include <stdlib.h>
#include <unistd.h>

void table_job_clear(struct table_job *job) {
    json_decref(job->reply);
    free(job->result);
    if (job->fd >= 0)
        (void)close(job->fd);
    job->reply = NULL;
    job->result = NULL;
    job->result_bytes = 0;
    job->fd = -1;
}

void table_job_end(struct table_job *job, bool ok, json_t *reply) {
    job->reply = reply;
    if (ok && (reply != NULL || table_out_of_memory(&job->error)))
        job->error.status = STATUS_OK;
    else
        table_job_clear(job);
    job->done(job);
}

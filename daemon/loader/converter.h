/* Turns a source's rows into what the device holds, a bounded step at a time: scaled if asked, rounded once,
 * all finite, and none ruined by the rounding. Load threads; whoever opens one closes it. */
#ifndef DAEMON_LOADER_CONVERTER_H
#define DAEMON_LOADER_CONVERTER_H

#include "daemon/loader/source.h"

struct converter {
    struct source *source;
    bool normalize;
    uint32_t step_rows; /* the most that one step takes */
    void *weights;      /* the last step's result */
    void *raw;          /* as the source gave them */
    float *row;
    double *wide_row;
};

/* Call converter_close whether or not this succeeds. */
MUST_CHECK bool converter_open(struct source *source, bool normalize, struct converter *converter,
                               struct error *error);
MUST_CHECK bool converter_step(struct converter *converter, uint32_t first_row, uint32_t rows,
                               struct error *error);
void converter_close(struct converter *converter);

#endif

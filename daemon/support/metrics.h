/* Writes Prometheus's text format. It keeps no values of its own. Any thread. */
#ifndef DAEMON_SUPPORT_METRICS_H
#define DAEMON_SUPPORT_METRICS_H

#include <stdint.h>
#include <stdio.h>

/* Names and values in turn. A value may be any UTF-8. */
#define METRICS_LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* A family is announced once, and all its samples follow. `labels` may be NULL. */
void metrics_family(FILE *out, const char *name, const char *type, const char *help);
void metrics_sample(FILE *out, const char *name, const char *const *labels, double value);

/* A family of one sample. */
void metrics_gauge(FILE *out, const char *name, const char *help, double value);

struct metrics_buckets {
    const uint64_t *counts; /* not cumulative */
    size_t count;
    size_t bounded;     /* the rest show only under "+Inf" */
    double first_bound; /* each later one is twice the last */
};

void metrics_histogram(FILE *out, const char *name, const char *help, struct metrics_buckets buckets,
                       double sum);

#endif

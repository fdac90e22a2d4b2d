#include "daemon/support/metrics.h"

#include <inttypes.h>

void metrics_family(FILE *out, const char *name, const char *type, const char *help) {
    (void)fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_label(FILE *out, const char *name, const char *value) {
    (void)fprintf(out, "%s=\"", name);
    for (; *value != '\0'; value++) {
        if (*value == '\\' || *value == '"' || *value == '\n')
            (void)fputc_unlocked('\\', out);
        (void)fputc_unlocked(*value == '\n' ? 'n' : *value, out);
    }
    (void)fputc_unlocked('"', out);
}

void metrics_sample(FILE *out, const char *name, const char *const *labels, double value) {
    (void)fputs(name, out);
    for (size_t i = 0; labels != NULL && labels[i] != NULL; i += 2) {
        (void)fputc_unlocked(i == 0 ? '{' : ',', out);
        write_label(out, labels[i], labels[i + 1]);
    }
    (void)fprintf(out, "%s %.15g\n", labels != NULL ? "}" : "", value);
}

void metrics_gauge(FILE *out, const char *name, const char *help, double value) {
    metrics_family(out, name, "gauge", help);
    metrics_sample(out, name, NULL, value);
}

void metrics_histogram(FILE *out, const char *name, const char *help, struct metrics_buckets buckets,
                       double sum) {
    metrics_family(out, name, "histogram", help);
    uint64_t total = 0;
    for (size_t i = 0; i < buckets.count; i++) {
        total += buckets.counts[i];
        if (i < buckets.bounded)
            (void)fprintf(out, "%s_bucket{le=\"%.10g\"} %" PRIu64 "\n", name,
                          buckets.first_bound * (double)(1ULL << i), total);
    }
    (void)fprintf(out, "%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, total);
    (void)fprintf(out, "%s_sum %.15g\n%s_count %" PRIu64 "\n", name, sum, name, total);
}

/* Runs a program on the CPU. Any thread; allocates nothing, and takes 64 KiB of stack. */
#ifndef DAEMON_EPILOGUE_EVALUATE_H
#define DAEMON_EPILOGUE_EVALUATE_H

#include "daemon/epilogue/program.h"

/* Vector widths, narrowest first. All give the same bits. */
enum evaluate_isa { EVALUATE_PORTABLE, EVALUATE_AVX2, EVALUATE_AVX512 };

enum evaluate_isa evaluate_widest_isa(void);

/* Some of one row's values, as epilogue_evaluate takes them. */
struct evaluate_range {
    const float *vectors;
    uint32_t first_column, count;
    float *x;
};

void evaluate_program(const struct program *program, enum evaluate_isa isa, struct evaluate_range range);

#endif

/* An expression as a list of fp32 operations, each naming earlier ones as its operands; the last is the
 * result. The evaluator and the IR writer both read this form, so a function is defined once. */
#ifndef DAEMON_EPILOGUE_PROGRAM_H
#define DAEMON_EPILOGUE_PROGRAM_H

#include <stdbool.h>
#include <stdint.h>

enum {
    PROGRAM_STEPS_MAX = 2048,
    PROGRAM_SLOTS_MAX = 128, /* values alive at once */
};

/* Grouped by the number of operands. A comparison gives 1 or 0. */
enum operation {
    OP_X,
    OP_COLUMN,
    OP_VECTOR,
    OP_CONSTANT,

    OP_NEGATE,
    OP_ABS,
    OP_FLOOR,
    OP_SQRT,
    OP_EXP,
    OP_LOG,
    OP_TANH,
    OP_ERF,
    OP_ERFC,

    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_REMAINDER,
    OP_MIN,
    OP_MAX,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_EQUAL,
    OP_NOT_EQUAL,

    OP_SELECT,
    OP_COUNT
};

/* The index of the step that computes a value. */
typedef uint16_t program_value;

struct step {
    enum operation operation;
    program_value operands[3];
    uint8_t slot;   /* where the evaluator keeps the value; never an operand's slot */
    uint8_t vector; /* OP_VECTOR */
    float constant; /* OP_CONSTANT */
};

struct program {
    uint32_t vector_count;
    uint32_t step_count;
    bool full; /* a step did not fit, and the program is of no use */
    struct step steps[PROGRAM_STEPS_MAX];
};

static inline int operation_operands(enum operation operation) {
    return (operation >= OP_NEGATE) + (operation >= OP_ADD) + (operation >= OP_SELECT);
}

program_value program_append(struct program *program, struct step step);
program_value program_constant(struct program *program, float constant);
program_value program_unary(struct program *program, enum operation operation, program_value a);
program_value program_binary(struct program *program, enum operation operation, program_value a,
                             program_value b);
program_value program_select(struct program *program, program_value condition, program_value chosen,
                             program_value otherwise);

/* Called once, after the last step. False if more than PROGRAM_SLOTS_MAX values are alive at once. */
bool program_assign_slots(struct program *program);

#endif

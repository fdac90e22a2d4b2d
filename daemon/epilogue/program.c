#include "daemon/epilogue/program.h"

program_value program_append(struct program *program, struct step step) {
    if (program->step_count == PROGRAM_STEPS_MAX) {
        program->full = true;
        return 0;
    }
    program->steps[program->step_count] = step;
    return (program_value)program->step_count++;
}

program_value program_constant(struct program *program, float constant) {
    return program_append(program, (struct step){.operation = OP_CONSTANT, .constant = constant});
}

program_value program_unary(struct program *program, enum operation operation, program_value a) {
    return program_append(program, (struct step){.operation = operation, .operands = {a}});
}

program_value program_binary(struct program *program, enum operation operation, program_value a,
                             program_value b) {
    return program_append(program, (struct step){.operation = operation, .operands = {a, b}});
}

program_value program_select(struct program *program, program_value condition, program_value chosen,
                             program_value otherwise) {
    return program_append(program,
                          (struct step){.operation = OP_SELECT, .operands = {condition, chosen, otherwise}});
}

bool program_assign_slots(struct program *program) {
    uint32_t last_use[PROGRAM_STEPS_MAX] = {0};
    for (uint32_t i = 0; i < program->step_count; i++) {
        const struct step *step = &program->steps[i];
        for (int j = 0; j < operation_operands(step->operation); j++)
            last_use[step->operands[j]] = i;
    }

    uint32_t free_from[PROGRAM_SLOTS_MAX] = {0};
    for (uint32_t i = 0; i < program->step_count; i++) {
        int slot = 0;
        while (slot < PROGRAM_SLOTS_MAX && free_from[slot] > i)
            slot++;
        if (slot == PROGRAM_SLOTS_MAX)
            return false;
        program->steps[i].slot = (uint8_t)slot;
        free_from[slot] = last_use[i] + 1;
    }
    return true;
}

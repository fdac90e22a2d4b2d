/* From a program to NVVM IR, in the LLVM 7 dialect that libNVVM reads for every architecture. Any thread. */
#ifndef DAEMON_EPILOGUE_IR_WRITE_H
#define DAEMON_EPILOGUE_IR_WRITE_H

#include "daemon/epilogue/program.h"
#include "daemon/epilogue/text.h"

#define IR_FUNCTION "@matmuld_epilogue"

enum { IR_VERSION_MAJOR = 2 };

/* The lines that open and close every module. `node` is a metadata number that the module does not use. */
void ir_write_target(struct text *ir);
void ir_write_version(struct text *ir, unsigned long node);

void ir_write_program(struct text *ir, const struct program *program);

#endif

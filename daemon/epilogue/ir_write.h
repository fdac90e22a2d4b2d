/* From a program to NVVM IR, in the LLVM 7 dialect that libNVVM reads for every architecture. Any thread. */
#ifndef DAEMON_EPILOGUE_IR_WRITE_H
#define DAEMON_EPILOGUE_IR_WRITE_H

#include "daemon/epilogue/builder.h"
#include "daemon/epilogue/program.h"

#define IR_FUNCTION_NAME "matmuld_epilogue"
#define IR_FUNCTION "@" IR_FUNCTION_NAME

enum { IR_VERSION_MAJOR = 2 };

/* What every module needs: the target first, on one line and without its end; the version as metadata node 0.
 */
void ir_write_target(struct builder *ir);
void ir_write_version(struct builder *ir);

void ir_write_program(struct builder *ir, const struct program *program);

#endif

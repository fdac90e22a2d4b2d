/* Rewrites of a module's text, in the order that they run. Each keeps every line at its number, so that
 * libNVVM's messages point into the user's own file. Any thread. */
#ifndef DAEMON_EPILOGUE_IR_PASSES_H
#define DAEMON_EPILOGUE_IR_PASSES_H

#include "daemon/epilogue/builder.h"

typedef bool ir_pass_fn(struct span module, struct builder *out, struct error *error);

/* Refuses what is not IR for a GPU that defines the epilogue's function, saying what it is instead. Gives the
 * text without a byte order mark. */
ir_pass_fn ir_check;

/* From a newer LLVM's spelling to LLVM 7's, without metadata, fast-math flags and unknown attributes. */
ir_pass_fn ir_downgrade;

/* Defines the intrinsics that libNVVM lacks. */
ir_pass_fn ir_supply_intrinsics;

/* Gives opaque pointers a type, with a cast wherever one is used. */
ir_pass_fn ir_type_pointers;

/* fastmath: spells out each flushing, fused or approximate instruction. The compiler is left no choice, so
 * the bits are the same in every kernel, and the kernels' own arithmetic stays exact. */
ir_pass_fn ir_relax;

#endif

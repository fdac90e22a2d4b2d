/* From an expression to a program. Any thread. */
#ifndef DAEMON_EPILOGUE_PARSE_H
#define DAEMON_EPILOGUE_PARSE_H

#include "daemon/epilogue/epilogue.h"
#include "daemon/epilogue/parser.h"
#include "daemon/epilogue/program.h"

/* Fills the zeroed `program` from `spec->expression`. */
MUST_CHECK bool parse_expression(const struct epilogue_spec *spec, struct program *program,
                                 struct error *error);

#endif

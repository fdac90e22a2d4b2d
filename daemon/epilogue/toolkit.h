/* Finds the parts of the CUDA toolkit that compile epilogues, wherever it was installed. Any thread.
 * MATMULD_CUDA_HOME, if set, is the only place searched. */
#ifndef DAEMON_EPILOGUE_TOOLKIT_H
#define DAEMON_EPILOGUE_TOOLKIT_H

#include "proto/status.h"

enum toolkit_library { TOOLKIT_NVVM, TOOLKIT_NVJITLINK };

/* A handle for dlsym, never to be closed. `neighbour` is NULL or an address in a library of the toolkit that
 * is searched first, since the parts must be of one release. */
MUST_CHECK bool toolkit_open(enum toolkit_library library, const void *neighbour, void **handle,
                             struct error *error);

/* libdevice's bitcode, which the caller frees. */
MUST_CHECK bool toolkit_read_libdevice(const void *neighbour, char **bitcode, size_t *bytes,
                                       struct error *error);

#endif

/* matmuld._native: libmatmuld's connections and buffers as Python objects, for the package's own use.
 * Everything here lets go of the GIL, if there is one, while it waits. One thread at a time uses a
 * connection. */
#ifndef CLIENTS_PYTHON_NATIVE_NATIVE_H
#define CLIENTS_PYTHON_NATIVE_NATIVE_H

#include <Python.h>
#include <stdbool.h>
#include <string.h>

#include "clients/c/matmuld.h"

extern PyType_Spec connection_spec, buffer_spec;
extern PyTypeObject *buffer_type;

/* Raises the package's exception for `status`, or whatever a signal's handler has raised. Returns NULL. */
PyObject *native_raise(mmd_status status, const char *message);

/* Takes over `buffer`, even if it fails. `owner` is the serial number of its connection. */
PyObject *buffer_wrap(mmd_buffer *buffer, unsigned long owner, bool is_result);
/* NULL if `object` is no Buffer. */
mmd_buffer *buffer_unwrap(PyObject *object);
/* For os.register_at_fork: afterwards, neither process sees what the other writes to a buffer. Each buffer
 * must be whole pages. */
PyObject *buffer_before_fork(PyObject *module, PyObject *arguments);
PyObject *buffer_after_fork_in_parent(PyObject *module, PyObject *arguments);
PyObject *buffer_after_fork_in_child(PyObject *module, PyObject *arguments);
/* Whether the process's live buffers leave room to put one more result in shared memory unasked. */
bool buffer_has_room(size_t bytes);

/* A product's arguments, which keep their arrays in place until released. */
struct request {
    mmd_request product;
    const char *search; /* as for gemm_submit */
    Py_buffer a, c;
};

/* `arguments` is (a, c, m, k, dtype, out_dtype, options), as _native.pyi describes. */
bool request_read(PyObject *const *arguments, Py_ssize_t count, struct request *request);
void request_release(struct request *request);

/* (columns, version, label) */
PyObject *request_result(const mmd_result *result);

#endif

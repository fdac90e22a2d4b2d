#include "clients/python/native/native.h"

#include "proto/wide_row.h"

PyTypeObject *buffer_type;

PyObject *native_raise(mmd_status status, const char *message) {
    if (PyErr_Occurred())
        return NULL;
    /* Importing may run code that calls the library, so the message is copied first. */
    PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
    PyObject *errors = text ? PyImport_ImportModule("matmuld._errors") : NULL;
    PyObject *error = errors ? PyObject_CallMethod(errors, "error_for", "sOi", mmd_status_name(status), text,
                                                   mmd_status_retry(status))
                             : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    Py_XDECREF(text);
    return NULL;
}

/* The caller sees to it that the arrays are contiguous, and of doubles, floats and one int for each row. */
static PyObject *scale_rows(PyObject *module, PyObject *arguments) {
    (void)module;
    Py_buffer from, to, exponents;
    Py_ssize_t k = 0;
    if (!PyArg_ParseTuple(arguments, "y*w*w*n", &from, &to, &exponents, &k))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    for (Py_ssize_t row = 0; row < exponents.len / (Py_ssize_t)sizeof(int); row++)
        ((int *)exponents.buf)[row] =
            wide_row_scale((const double *)from.buf + row * k, (float *)to.buf + row * k, (size_t)k);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    PyBuffer_Release(&exponents);
    Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {{"detach_results", buffer_detach_results, METH_NOARGS, NULL},
                                      {"scale_rows", scale_rows, METH_VARARGS, NULL},
                                      {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "matmuld._native", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *connection_type = module ? (PyTypeObject *)PyType_FromSpec(&connection_spec) : NULL;
    buffer_type = connection_type ? (PyTypeObject *)PyType_FromSpec(&buffer_spec) : NULL;
    if (!buffer_type || PyModule_AddType(module, connection_type) < 0 ||
        PyModule_AddType(module, buffer_type) < 0 ||
        PyModule_AddStringConstant(module, "release", mmd_release()) < 0)
        Py_CLEAR(module);
    Py_XDECREF((PyObject *)connection_type);
    return module;
}

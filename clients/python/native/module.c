#include "clients/python/native/native.h"

#include "proto/vector_value.h"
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

/* The index of the first double that f32 cannot stand for in a vector, and why; or None. */
static PyObject *vector_fault(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer values;
    if (!PyArg_ParseTuple(arguments, "y*", &values))
        return NULL;
    const char *fault = NULL;
    Py_ssize_t count = 0;
    while (!fault && count < values.len / (Py_ssize_t)sizeof(double))
        fault = vector_value_fault(((const double *)values.buf)[count++], ELEMENT_F64);
    PyBuffer_Release(&values);
    return fault ? Py_BuildValue("ns", count - 1, fault) : Py_NewRef(Py_None);
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"before_fork", buffer_before_fork, METH_NOARGS, NULL},
        {"after_fork_in_parent", buffer_after_fork_in_parent, METH_NOARGS, NULL},
        {"after_fork_in_child", buffer_after_fork_in_child, METH_NOARGS, NULL},
        {"vector_fault", vector_fault, METH_VARARGS, NULL},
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
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0)
        Py_CLEAR(module);
#endif
    Py_XDECREF((PyObject *)connection_type);
    return module;
}

#include "clients/python/native/native.h"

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

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {{"detach_results", buffer_detach_results, METH_NOARGS, NULL}, {0}};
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

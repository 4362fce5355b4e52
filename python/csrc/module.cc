// plait._core: Plait for Python, on the stable ABI of CPython 3.10.
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "plait/plait.h"

namespace {

PyObject* Version(PyObject*, PyObject*) { return PyUnicode_FromString(plait_version()); }

PyMethodDef functions[] = {{"version", Version, METH_NOARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plait._core", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&definition); }

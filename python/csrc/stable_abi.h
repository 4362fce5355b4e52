// The stable ABI of CPython 3.10, and the buffer protocol.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

// The buffer protocol joined the limited API in 3.11. 3.10 exports the same struct and functions.
extern "C" {
struct Py_buffer {
  void* buf;
  PyObject* obj;
  Py_ssize_t len;
  Py_ssize_t itemsize;
  int readonly;
  int ndim;
  char* format;
  Py_ssize_t* shape;
  Py_ssize_t* strides;
  Py_ssize_t* suboffsets;
  void* internal;
};
PyAPI_FUNC(int) PyObject_CheckBuffer(PyObject* object);
PyAPI_FUNC(int) PyObject_GetBuffer(PyObject* object, Py_buffer* view, int flags);
PyAPI_FUNC(int) PyBuffer_FillInfo(Py_buffer* view, PyObject* object, void* memory, Py_ssize_t bytes,
                                  int readonly, int flags);
PyAPI_FUNC(void) PyBuffer_Release(Py_buffer* view);
}

namespace plait::python {

constexpr int kFormatAndStrides = 0x1c;  // PyBUF_RECORDS_RO
constexpr int kGetBufferSlot = 1;        // Py_bf_getbuffer

}  // namespace plait::python

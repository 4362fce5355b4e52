// _core.SharedMemory: memory from plait_alloc, which lives as long as any buffer of it.
#include <cstddef>

#include "python/csrc/arguments.h"
#include "python/csrc/class.h"
#include "python/csrc/module.h"

namespace plait::python {
namespace {

struct SharedMemory {
  SharedArray<std::byte> start;
  Py_ssize_t bytes;
};

Ref AllocateShared(PyObject* /*module*/, PyObject* size) {
  const Py_ssize_t bytes = ToInteger(size, "the size in bytes", 0, PY_SSIZE_T_MAX);
  // NumPy takes a null pointer to mean that it should allocate.
  return Class<SharedMemory>::New({Allocate<std::byte>(bytes == 0 ? 1 : bytes), bytes});
}

int GetBuffer(PyObject* self, Py_buffer* view, int flags) {
  const SharedMemory& memory = Class<SharedMemory>::Of(self);
  return PyBuffer_FillInfo(view, self, memory.start.get(), memory.bytes, /*readonly=*/0, flags);
}

}  // namespace

void AddSharedMemory(PyObject* module) {
  static PyMethodDef functions[] = {Method<AllocateShared>("allocate", METH_O), {}};
  if (PyModule_AddFunctions(module, functions) != 0) throw PythonError();
  Class<SharedMemory>::AddTo(module, "plait._core.SharedMemory",
                             {{kGetBufferSlot, reinterpret_cast<void*>(GetBuffer)}});
}

}  // namespace plait::python

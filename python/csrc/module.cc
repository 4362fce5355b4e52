#include "python/csrc/module.h"

#include <string>

#include "python/csrc/class.h"

namespace plait::python {
namespace {

Ref Version(PyObject* /*module*/, PyObject* /*none*/) {
  return Own(PyUnicode_FromString(plait_version()));
}

void AddKinds(PyObject* module) {
  for (const plait_kind kind : {PLAIT_BARRIER, PLAIT_BROADCAST, PLAIT_ALLREDUCE, PLAIT_REDUCE,
                                PLAIT_ALLGATHER, PLAIT_GATHER, PLAIT_SCATTER, PLAIT_REDUCE_SCATTER,
                                PLAIT_ALLTOALL, PLAIT_SEND, PLAIT_RECV}) {
    std::string name = plait_name_format(PLAIT_KINDS, kind);
    for (char& each : name) each = each == '_' ? each : each - 'a' + 'A';
    if (PyModule_AddIntConstant(module, name.c_str(), kind) != 0) throw PythonError();
  }
}

Ref MakeModule() {
  static PyMethodDef functions[] = {Method<Version>("version", METH_NOARGS), {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plait._core", nullptr, -1, functions};
  Ref module = Own(PyModule_Create(&definition));
  for (const auto add : {AddKinds, AddGroup, AddRequest, AddSharedMemory}) add(module.get());
  return module;
}

}  // namespace
}  // namespace plait::python

// NOLINTNEXTLINE(bugprone-reserved-identifier)
PyMODINIT_FUNC PyInit__core() { return plait::python::Guard(plait::python::MakeModule); }

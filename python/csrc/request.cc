// _core.Request: an operation that Python waits for later.
#include <algorithm>
#include <utility>

#include "python/csrc/arguments.h"
#include "python/csrc/class.h"
#include "python/csrc/module.h"

namespace plait::python {
namespace {

using RequestClass = Class<Operation::Pointer>;

Ref Wait(PyObject* self, PyObject* patience) {
  return Own(PyBool_FromLong(RequestClass::Of(self)->Await(ToMilliseconds(patience)) ? 1 : 0));
}

Ref Result(PyObject* self, PyObject* /*none*/) { return RequestClass::Of(self)->Result(); }

Ref SetTimeout(PyObject* self, PyObject* timeout) {
  RequestClass::Of(self)->SetTimeout(std::max<uint64_t>(ToMilliseconds(timeout), 1));
  return None();
}

}  // namespace

void AddRequest(PyObject* module) {
  static PyMethodDef methods[] = {Method<Wait>("wait", METH_O),
                                  Method<Result>("result", METH_NOARGS),
                                  Method<SetTimeout>("set_timeout", METH_O),
                                  {}};
  RequestClass::AddTo(module, "plait._core.Request", {{Py_tp_methods, methods}});
}

Ref NewRequest(Operation::Pointer operation) { return RequestClass::New(std::move(operation)); }

}  // namespace plait::python

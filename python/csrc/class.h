// A C++ class as a Python class that only this extension instantiates.
#pragma once

#include <new>
#include <utility>
#include <vector>

#include "python/csrc/interpreter.h"

namespace plait::python {

template <typename T>
class Class {
 public:
  static void AddTo(PyObject* module, const char* name, std::vector<PyType_Slot> slots) {
    slots.push_back({Py_tp_dealloc, reinterpret_cast<void*>(Deallocate)});
    slots.push_back({});
    PyType_Spec spec{name, sizeof(Instance), 0,
                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
    type_ = reinterpret_cast<PyTypeObject*>(Own(PyType_FromSpec(&spec)).release());
    if (PyModule_AddType(module, type_) != 0) throw PythonError();
  }

  static Ref New(T value) {
    Ref self = Own(PyType_GenericAlloc(type_, 0));
    new (&Of(self.get())) T(std::move(value));
    return self;
  }

  static T& Of(PyObject* self) { return reinterpret_cast<Instance*>(self)->value; }

 private:
  struct Instance {
    PyObject head;
    T value;
  };

  static void Deallocate(PyObject* self) {
    Of(self).~T();
    PyObject_Free(self);
    Py_DECREF(type_);
  }

  static inline PyTypeObject* type_ = nullptr;
};

// An entry in a table of methods, for a function that throws.
template <Ref (*Function)(PyObject* self, PyObject* arguments)>
constexpr PyMethodDef Method(const char* name, int convention) {
  const PyCFunction guarded = [](PyObject* self, PyObject* arguments) {
    return Guard([&] { return Function(self, arguments); });
  };
  return {name, guarded, convention, nullptr};
}

template <typename... Outputs>
void Parse(PyObject* arguments, const char* format, Outputs*... outputs) {
  if (PyArg_ParseTuple(arguments, format, outputs...) == 0) throw PythonError();
}

}  // namespace plait::python

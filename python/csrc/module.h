// The parts of plait._core. _core.pyi says what each gives Python.
#pragma once

#include "python/csrc/interpreter.h"
#include "python/csrc/operation.h"

namespace plait::python {

void AddGroup(PyObject* module);
void AddRequest(PyObject* module);
void AddSharedMemory(PyObject* module);

Ref NewRequest(Operation::Pointer operation);

}  // namespace plait::python

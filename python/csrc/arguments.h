// Python's values as the fields of plait.h. `name` is for the error.
#pragma once

#include <cstdint>
#include <vector>

#include "python/csrc/interpreter.h"

namespace plait::python {

int64_t ToInteger(PyObject* value, const char* name, int64_t least, int64_t most);
std::vector<uint64_t> ToIntegers(PyObject* values, const char* name, int64_t most);
double ToDouble(PyObject* value);

// From seconds or a timedelta, rounded up. Infinity is PLAIT_NO_TIMEOUT.
uint64_t ToMilliseconds(PyObject* duration);
// As that, but None is 0, for the default, and a zero duration is refused.
uint64_t ToTimeout(PyObject* duration);

plait_reduction ToReduction(PyObject* name);

}  // namespace plait::python

#include "python/csrc/arguments.h"

#include <cmath>
#include <utility>

namespace plait::python {

int64_t ToInteger(PyObject* value, const char* name, int64_t least, int64_t most) {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (number == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw PythonError();
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s must be an integer, not %R", name, Py_TYPE(value));
    throw PythonError();
  }
  if (overflow != 0 || number < least || number > most) {
    Fail(name, overflow != 0 ? " is" : Cat(" is ", number, ","), " out of range; use one from ",
         least, " to ", most);
  }
  return number;
}

std::vector<uint64_t> ToIntegers(PyObject* values, const char* name, int64_t most) {
  const Ref items = Own(PySequence_Tuple(values));
  std::vector<uint64_t> numbers(PyTuple_Size(items.get()));
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = ToInteger(PyTuple_GetItem(items.get(), i), name, 0, most);
  }
  return numbers;
}

double ToDouble(PyObject* value) {
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return number;
}

uint64_t ToMilliseconds(PyObject* duration) {
  const bool is_number = PyNumber_Check(duration) != 0;
  if (!is_number && PyObject_HasAttrString(duration, "total_seconds") == 0) {
    PyErr_Format(PyExc_TypeError, "a timeout is seconds or a timedelta, not %R", duration);
    throw PythonError();
  }
  const Ref seconds =
      is_number ? Share(duration) : Own(PyObject_CallMethod(duration, "total_seconds", nullptr));
  const double ms = std::ceil(ToDouble(seconds.get()) * 1000);
  if (!(ms >= 0)) Fail("the timeout is negative or NaN; use math.inf for no limit");
  return ms < 0x1p63 ? static_cast<uint64_t>(ms) : PLAIT_NO_TIMEOUT;
}

uint64_t ToTimeout(PyObject* duration) {
  if (duration == Py_None) return 0;
  const uint64_t ms = ToMilliseconds(duration);
  if (ms == 0) Fail("the timeout is 0; use None for the default, or math.inf for no limit");
  return ms;
}

plait_reduction ToReduction(PyObject* name) {
  // Parsing a name takes as long as a small allreduce, so the last one is remembered.
  static PyObject* last_name = nullptr;
  static plait_reduction last = PLAIT_SUM;
  if (name == last_name) return last;
  const char* text = nullptr;
  if (PyArg_Parse(name, "s;op must be a name, such as \"sum\" or \"max\"", &text) == 0) {
    throw PythonError();
  }
  plait_reduction parsed = PLAIT_SUM;
  if (plait_name_parse(PLAIT_REDUCTIONS, text, &parsed) != PLAIT_OK) Fail(plait_error_message());
  last = parsed;
  Py_XDECREF(std::exchange(last_name, Py_NewRef(name)));
  return parsed;
}

}  // namespace plait::python

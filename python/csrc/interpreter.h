// References, exceptions, the GIL and Ctrl-C. All of this extension needs the GIL unless it says
// so.
#pragma once

// clang-format off: Python's header goes first.
#include "python/csrc/stable_abi.h"
// clang-format on

#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>

#include "plait/plait.hpp"

namespace plait::python {

// How often a wait checks for Ctrl-C.
constexpr uint64_t kSignalIntervalMs = 50;

// Thrown when Python's own exception is set.
struct PythonError : std::exception {};

using Ref = detail::Handle<PyObject, Py_DecRef>;

// Takes the new reference that a function of Python's returned, or throws its failure.
inline Ref Own(PyObject* object) {
  if (object == nullptr) throw PythonError();
  return Ref(object);
}
inline Ref Share(PyObject* object) { return Ref(Py_NewRef(object)); }
inline Ref None() { return Share(Py_None); }

// Calls a function of this package's Python half, with a tuple.
Ref CallPython(const char* module, const char* function, const Ref& arguments);

// On the main thread, runs Python's signal handlers, and throws what they raise.
inline void CheckSignals() {
  if (PyErr_CheckSignals() != 0) throw PythonError();
}

class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  ~GilReleased();

 private:
  PyThreadState* state_;
};

// Sets Python's exception from the one being handled.
void RaiseCurrentError();

// The boundary of every function that Python calls. `body` returns a Ref.
template <typename Body>
PyObject* Guard(Body body) {
  try {
    return body().release();
  } catch (const std::exception&) {
    RaiseCurrentError();
    return nullptr;
  }
}

template <typename... Parts>
std::string Cat(const Parts&... parts) {
  const auto text = []<typename Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      return std::to_string(part);
    } else {
      return std::string(part);
    }
  };
  return (text(parts) + ...);
}

template <plait_status Status = PLAIT_ERROR_INVALID, typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(const Parts&... parts) {
  throw Error(Status, Cat(parts...));
}

}  // namespace plait::python

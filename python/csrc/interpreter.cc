#include "python/csrc/interpreter.h"

#include <unistd.h>

#include <new>

namespace plait::python {
namespace {

// Before 3.14, a daemon thread that asks for the GIL of an exiting interpreter gets pthread_exit,
// which would run our destructors without the GIL. This stops the thread instead, as 3.14 does.
template <typename Body>
[[gnu::noinline]] void StopIfUnwound(Body body) {
  struct Stopper {
    ~Stopper() {
      if (!returned) {
        for (;;) pause();
      }
    }
    bool returned = false;
  } stopper;
  body();
  stopper.returned = true;
}

}  // namespace

GilReleased::~GilReleased() {
  StopIfUnwound([this] { PyEval_RestoreThread(state_); });
}

Ref CallPython(const char* module, const char* function, const Ref& arguments) {
  PyObject* result = nullptr;
  StopIfUnwound([&] {
    const Ref imported(PyImport_ImportModule(module));
    const Ref callable(imported ? PyObject_GetAttrString(imported.get(), function) : nullptr);
    if (callable) result = PyObject_CallObject(callable.get(), arguments.get());
  });
  return Own(result);
}

void RaiseCurrentError() {
  try {
    throw;
  } catch (const PythonError&) {
    return;
  } catch (const Error& error) {
    Guard([&] {
      const Ref arguments =
          Own(Py_BuildValue("sy", plait_name_format(PLAIT_STATUSES, error.status()), error.what()));
      const Ref made = CallPython("plait._exceptions", "error_for", arguments);
      PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(made.get())), made.get());
      return Ref();
    });
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

}  // namespace plait::python

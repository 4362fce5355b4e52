#include "pytorch/csrc/interpreter.h"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <future>
#include <thread>

namespace plait::pytorch {

void CheckSignals() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void WithoutGil(const std::function<void()>& body) {
  if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) return body();
  const pybind11::gil_scoped_release released;
  body();
}

Group MakeInterruptibly(std::function<Group()> make, const Group* parent) {
  std::packaged_task<Group()> task(std::move(make));
  std::future<Group> made = task.get_future();
  std::thread thread(std::move(task));
  try {
    while (made.wait_for(kSignalInterval) != std::future_status::ready) CheckSignals();
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  return Translated([&] { return made.get(); }, parent);
}

std::exception_ptr DistributedError(plait_status status, const std::string& message,
                                    const Group* group) {
  // A refused call says nothing of the others, and in a forked child the group cannot be asked.
  const bool asks = group != nullptr && status != PLAIT_ERROR_INVALID;
  const std::vector<int32_t> lost = asks ? group->LostRanks() : std::vector<int32_t>();
  return std::make_exception_ptr(c10::DistBackendError(
      {__func__, __FILE__, __LINE__},
      c10::str("Plait ", plait_name_format(PLAIT_STATUSES, status), " error",
               lost.empty() ? "" : " (lost ranks: " + c10::Join(", ", lost) + ")", ": ", message)));
}

}  // namespace plait::pytorch

// Waiting beside Python, and failing into it.
#pragma once

#include <torch/csrc/Exceptions.h>

#include <chrono>
#include <exception>
#include <functional>
#include <string>

#include "plait/plait.hpp"

namespace plait::pytorch {

using namespace std::chrono_literals;

// How long a wait goes between looks for Ctrl-C.
constexpr auto kSignalPause = 50ms;

// On the main thread, runs Python's signal handlers, and throws what they raise.
void CheckSignals();

// Runs `body` without the GIL, which the caller may or may not hold.
void WithoutGil(const std::function<void()>& body);

// Runs a call that cannot be interrupted on a thread that can be left behind.
Group MakeInterruptibly(std::function<Group()> make, const Group* parent = nullptr);

// Its message begins with the ranks that `group` has lost, for plait/_errors.py.
std::exception_ptr DistributedError(plait_status status, const std::string& message,
                                    const Group* group = nullptr);

// A lambda as a binding that releases the GIL, and turns PyTorch's errors into Python's.
template <typename Function>
auto Unlocked(Function function) {
  return torch::wrap_pybind_function_no_gil(+function);
}

// Turns a plait::Error into PyTorch's.
template <typename Body>
auto Translated(Body body, const Group* group = nullptr) {
  try {
    return body();
  } catch (const Error& error) {
    std::rethrow_exception(DistributedError(error.status(), error.what(), group));
  }
}

}  // namespace plait::pytorch

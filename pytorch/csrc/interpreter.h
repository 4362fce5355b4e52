// The GIL, Ctrl-C and Python's exceptions.
#pragma once

#include <torch/csrc/Exceptions.h>

#include <chrono>
#include <exception>
#include <functional>
#include <string>

#include "plait/plait.hpp"

namespace plait::pytorch {

using namespace std::chrono_literals;

// How often a wait checks for Ctrl-C.
constexpr auto kSignalInterval = 50ms;

// On the main thread, runs Python's signal handlers, and throws what they raise.
void CheckSignals();

// Runs `body` without the GIL, which the caller may or may not hold.
void WithoutGil(const std::function<void()>& body);

// Runs `make`, which cannot be interrupted, on a thread that Ctrl-C abandons.
Group MakeInterruptibly(std::function<Group()> make, const Group* parent = nullptr);

// Its message begins with the ranks that `group` has lost, for plait/_errors.py.
std::exception_ptr DistributedError(plait_status status, const std::string& message,
                                    const Group* group = nullptr);

// These wrap a lambda as a binding that turns PyTorch's errors into Python's.
auto WithGil(auto function) { return torch::wrap_pybind_function(+function); }
auto NoGil(auto function) { return torch::wrap_pybind_function_no_gil(+function); }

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

// The state of a thread that is cheap enough to compare after every call.
#pragma once

#include <csignal>
#include <cstdint>
#include <map>
#include <string>

#include <gtest/gtest.h>

namespace plait::conformance {

// The calling thread's floating-point control, and its signal mask. The flags that record
// floating-point exceptions are left out, since any arithmetic may set them.
class ThreadState {
 public:
  ThreadState();
  bool operator==(const ThreadState&) const = default;

  // Compares with the calling thread now. `step` is what it has done since: "allreduce of 5 int8".
  ::testing::AssertionResult Unchanged(const std::string& step) const;

  // In words: "flush-to-zero" is "off".
  std::map<std::string, std::string> FloatControl() const;
  std::string BlockedSignals() const;

 private:
  uint64_t float_control_;
  uint64_t blocked_signals_;
};

// Makes the calling thread round toward zero and flush subnormals, as an application may.
void SetUnusualFloatControl();

// "SIGINT, SIGRTMIN+2", or "none". Bit 0 is signal 1.
std::string SignalNames(uint64_t signals);
uint64_t SignalBits(const sigset_t& signals);

}  // namespace plait::conformance

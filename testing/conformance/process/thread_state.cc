#include "testing/conformance/process/thread_state.h"

#include <fpu_control.h>

#include <array>
#include <cfenv>
#include <cstring>
#include <sstream>

namespace plait::conformance {
namespace {

struct ControlField {
  const char* name;
  int shift;
  int bits;
  std::array<const char*, 4> values{};  // If there are none, it is shown as a number.
};

uint64_t ReadFpuControl() {
  fpu_control_t control = 0;
  _FPU_GETCW(control);
  return control;
}

void WriteFpuControl(fpu_control_t control) { _FPU_SETCW(control); }

#if defined(__x86_64__)

// MXCSR is in the low half, and the x87 control word in the high one.
constexpr auto kControlFields = std::to_array<ControlField>({
    {"rounding", 13, 2, {"to nearest", "down", "up", "toward zero"}},
    {"flush-to-zero", 15, 1, {"off", "on"}},
    {"denormals-are-zero", 6, 1, {"off", "on"}},
    {"masked traps", 7, 6},
    {"x87 rounding", 42, 2, {"to nearest", "down", "up", "toward zero"}},
    {"x87 precision", 40, 2, {"single", "reserved", "double", "extended"}},
    {"x87 masked traps", 32, 6},
});

uint64_t ReadFloatControl() {
  return (__builtin_ia32_stmxcsr() & 0xffc0) | (ReadFpuControl() & 0xf3f) << 32;
}

// The trap is the x87's alone, so that no ordinary division by zero meets it.
void SetUnusualBits() {
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
  std::feclearexcept(FE_DIVBYZERO);
  WriteFpuControl(ReadFpuControl() & ~_FPU_MASK_ZM);
}

#elif defined(__aarch64__)

constexpr auto kControlFields = std::to_array<ControlField>({
    {"rounding", 22, 2, {"to nearest", "up", "down", "toward zero"}},
    {"flush-to-zero", 24, 1, {"off", "on"}},
    {"flush-to-zero of float16", 19, 1, {"off", "on"}},
    {"default NaN", 25, 1, {"off", "on"}},
    {"FPCR", 0, 32},
});

uint64_t ReadFloatControl() { return ReadFpuControl(); }
void SetUnusualBits() { WriteFpuControl(ReadFpuControl() | 1 << 24); }

#else

constexpr auto kControlFields = std::to_array<ControlField>({{"control word", 0, 32}});

uint64_t ReadFloatControl() { return ReadFpuControl(); }
void SetUnusualBits() {}

#endif

uint64_t ValueOf(const ControlField& field, uint64_t control) {
  return control >> field.shift & ((uint64_t{1} << field.bits) - 1);
}

// Those of its fields that differ from `other`.
std::string DescribeControl(uint64_t control, uint64_t other) {
  std::ostringstream text;
  for (const ControlField& field : kControlFields) {
    const uint64_t value = ValueOf(field, control);
    if (value == ValueOf(field, other)) continue;
    text << (text.tellp() == 0 ? "" : ", ") << field.name << " ";
    field.values[0] != nullptr ? text << field.values.at(value) : text << "0x" << std::hex << value;
  }
  return text.str();
}

uint64_t ReadBlockedSignals() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return SignalBits(blocked);
}

}  // namespace

ThreadState::ThreadState()
    : float_control_(ReadFloatControl()), blocked_signals_(ReadBlockedSignals()) {}

std::string ThreadState::FloatControl() const {
  return DescribeControl(float_control_, ~float_control_);
}

std::string ThreadState::BlockedSignals() const { return SignalNames(blocked_signals_); }

::testing::AssertionResult ThreadState::Unchanged(const std::string& step) const {
  const ThreadState now;
  if (now.float_control_ != float_control_) {
    return ::testing::AssertionFailure()
           << "during " << step << ", the calling thread's floating-point control changed from \""
           << DescribeControl(float_control_, now.float_control_) << "\" to \""
           << DescribeControl(now.float_control_, float_control_) << "\"";
  }
  if (now.blocked_signals_ != blocked_signals_) {
    return ::testing::AssertionFailure()
           << "during " << step << ", the calling thread's blocked signals changed from \""
           << BlockedSignals() << "\" to \"" << now.BlockedSignals() << "\"";
  }
  return ::testing::AssertionSuccess();
}

void SetUnusualFloatControl() {
  std::fesetround(FE_TOWARDZERO);
  SetUnusualBits();
}

std::string SignalNames(uint64_t signals) {
  std::string names;
  for (int signal = 1; signal <= 64; ++signal) {
    if ((signals >> (signal - 1) & 1) == 0) continue;
    const char* const name = sigabbrev_np(signal);
    names += names.empty() ? "SIG" : ", SIG";
    names += name != nullptr ? name : "RTMIN+" + std::to_string(signal - SIGRTMIN);
  }
  return names.empty() ? "none" : names;
}

uint64_t SignalBits(const sigset_t& signals) {
  uint64_t bits = 0;
  std::memcpy(&bits, &signals, sizeof(bits));
  return bits;
}

}  // namespace plait::conformance

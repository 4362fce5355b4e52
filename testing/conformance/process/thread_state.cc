#include "testing/conformance/process/thread_state.h"

#include <fpu_control.h>

#include <array>
#include <cfenv>
#include <cstring>
#include <sstream>

#include "tools/support/child.h"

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
    {"trap mask", 7, 6},
    {"x87 rounding", 42, 2, {"to nearest", "down", "up", "toward zero"}},
    {"x87 precision", 40, 2, {"single", "reserved", "double", "extended"}},
    {"x87 trap mask", 32, 6},
});

uint64_t ReadFloatControl() {
  return (__builtin_ia32_stmxcsr() & 0xffc0) | (ReadFpuControl() & 0xf3f) << 32;
}

// Only the x87's trap is enabled, so that an ordinary division by zero does not raise it.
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
    {"control register", 0, 32},
});

uint64_t ReadFloatControl() { return ReadFpuControl(); }
void SetUnusualBits() { WriteFpuControl(ReadFpuControl() | 1 << 24); }

#else

constexpr auto kControlFields = std::to_array<ControlField>({{"control word", 0, 32}});

uint64_t ReadFloatControl() { return ReadFpuControl(); }
void SetUnusualBits() {}

#endif

uint64_t ReadBlockedSignals() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return SignalBits(blocked);
}

}  // namespace

ThreadState::ThreadState()
    : float_control_(ReadFloatControl()), blocked_signals_(ReadBlockedSignals()) {}

std::map<std::string, std::string> ThreadState::FloatControl() const {
  std::map<std::string, std::string> fields;
  for (const ControlField& field : kControlFields) {
    const uint64_t value = float_control_ >> field.shift & ((uint64_t{1} << field.bits) - 1);
    std::ostringstream text;
    field.values[0] != nullptr ? text << field.values.at(value) : text << "0x" << std::hex << value;
    fields[field.name] = text.str();
  }
  return fields;
}

std::string ThreadState::BlockedSignals() const { return SignalNames(blocked_signals_); }

::testing::AssertionResult ThreadState::Unchanged(const std::string& step) const {
  const ThreadState now;
  if (now == *this) return ::testing::AssertionSuccess();
  auto failure = ::testing::AssertionFailure() << "during " << step << ":";
  const auto compare = [&](const std::string& name, const std::string& from,
                           const std::string& to) {
    if (from == to) return;
    failure << "\n  the thread's " << name << " changed from \"" << from << "\" to \"" << to << '"';
  };
  for (const auto& [name, value] : FloatControl()) {
    compare("floating-point " + name, value, now.FloatControl()[name]);
  }
  compare("blocked signals", BlockedSignals(), now.BlockedSignals());
  return failure;
}

void SetUnusualFloatControl() {
  std::fesetround(FE_TOWARDZERO);
  SetUnusualBits();
}

std::string SignalNames(uint64_t signals) {
  std::string names;
  for (int signal = 1; signal <= 64; ++signal) {
    if ((signals >> (signal - 1) & 1) == 0) continue;
    const char* const name = tools::SignalName(signal);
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

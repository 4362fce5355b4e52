// The clock of every deadline, and deadlines that may be infinite.
//
// A scheduler may suspend a job for longer than its timeouts. So this clock cannot pass a ceiling,
// which a thread keeps raising, and the time that it spends at the ceiling is not counted.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

#include "core/settings/settings.h"

namespace plait::core {

// Monotonic. While a ClockKeeper exists, it stands still when the process is suspended.
class Clock {
 public:
  // NOLINTBEGIN(readability-identifier-naming): the names that <chrono> asks of a clock.
  using duration = std::chrono::nanoseconds;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<Clock>;
  static constexpr bool is_steady = true;

  static time_point now() {
    const time_point ceiling = ceiling_.load(std::memory_order_acquire);
    return std::min(Uncapped(), ceiling);
  }
  // NOLINTEND(readability-identifier-naming)

  // Makes the clock notice a suspension sooner, if the timeout is short.
  static void NoteTimeout(uint64_t ms, time_point end) {
    if (ms < kShortTimeoutMs && end > short_until_.load(std::memory_order_relaxed))
      TickFasterUntil(end);
  }

 private:
  friend class ClockKeeper;

  static time_point Uncapped() {
    return time_point(std::chrono::steady_clock::now().time_since_epoch() -
                      suspended_.load(std::memory_order_relaxed));
  }
  static void TickFasterUntil(time_point end);

  static inline std::atomic<time_point> ceiling_ = time_point::max();
  static inline std::atomic<duration> suspended_ = duration::zero();
  static inline std::atomic<time_point> short_until_ = time_point::min();
};

// Keeps alive the thread that raises the ceiling. All keepers in a process share that thread.
class ClockKeeper {
 public:
  ClockKeeper();
  ClockKeeper(const ClockKeeper&) = delete;
  ClockKeeper& operator=(const ClockKeeper&) = delete;
  ~ClockKeeper();

 private:
  static void Tick();
};

using Time = Clock::time_point;

constexpr Time kNever = Time::max();

inline Time After(Time start, uint64_t ms) {
  constexpr uint64_t kCentury = uint64_t{100} * 365 * 24 * 3600 * 1000;
  if (ms > kCentury) return kNever;
  const Time end = start + std::chrono::milliseconds(ms);
  Clock::NoteTimeout(ms, end);
  return end;
}
inline Time After(uint64_t ms) { return After(Clock::now(), ms); }

// A timeout for poll(): rounded up, and -1 for never.
inline int MillisecondsUntil(Time deadline) {
  if (deadline == kNever) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT_MAX));
}

// A timeout for the public API: never 0, which would mean the default.
inline uint64_t TimeoutUntil(Time deadline) {
  return deadline == kNever ? UINT64_MAX : std::max(1, MillisecondsUntil(deadline));
}

}  // namespace plait::core

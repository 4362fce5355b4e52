// Tells whether a thread shares its core with others, from how long its yields take.
#pragma once

#include <sys/resource.h>

#include <utility>

#include "core/os/clock.h"
#include "core/settings/settings.h"

namespace plait::core {

// How often this thread has left its core while it could still run.
inline int64_t TimesSwitchedOut() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

class Crowding {
 public:
  bool crowded() const { return crowded_; }

  // Where system calls are expensive every yield is slow, so this also samples `count_switches`.
  void NoteYield(Clock::duration took, int64_t (*count_switches)()) {
    const bool slow = took > kSlowYield;
    if (slow && ++slow_yields_ == kSlowYieldsPerCheck) {
      const int64_t before = std::exchange(switches_, count_switches());
      slow_means_switched_ = switches_ - before >= kSlowYieldsPerCheck / 2;
      slow_yields_ = 0;
    }
    crowded_ = slow && slow_means_switched_;
  }

 private:
  int64_t switches_ = 0;
  int slow_yields_ = 0;
  bool slow_means_switched_ = true;
  bool crowded_ = false;
};

}  // namespace plait::core

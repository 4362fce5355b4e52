// A cheap clock for timestamps, on calls so short that reading the real clock would slow them.
#pragma once

#include <ctime>

#include "core/os/clock.h"
#include "core/settings/settings.h"

namespace plait::core {

// Exact, except within a burst of reads, where it may lag by kRecentTimeStride reads or one tick of
// the kernel's coarse clock, whichever is less. Not thread-safe.
class RecentTime {
 public:
  Time Read() {
    timespec tick;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &tick);
    if (tick.tv_nsec != tick_.tv_nsec || tick.tv_sec != tick_.tv_sec) [[unlikely]] {
      tick_.tv_nsec = tick.tv_nsec;
      tick_.tv_sec = tick.tv_sec;
      reads_ = 0;
    }
    ++reads_;
    if (reads_ <= kExactReadsPerTick || reads_ % kRecentTimeStride == 0) time_ = Clock::now();
    return time_;
  }

 private:
  timespec tick_{};
  uint32_t reads_ = 0;
  Time time_;
};

}  // namespace plait::core

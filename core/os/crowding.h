// Tells whether a waiting thread shares its core with others, from how long its yields and its
// polls take.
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
  // Whether the last yield ran another thread.
  bool crowded() const { return crowded_; }
  // Whether other threads have lately had much of the time in which this one waited.
  bool shared() const {
    return (current_.lost + previous_.lost) * kSharedCoreDivisor >
           current_.waited + previous_.waited;
  }

  // Where system calls are expensive every yield is slow, so this also samples `count_switches`.
  void NoteYield(Clock::duration took, int64_t (*count_switches)()) {
    const bool slow = took > kSlowYield;
    if (slow && ++slow_yields_ == kSlowYieldsPerCheck) {
      const int64_t before = std::exchange(switches_, count_switches());
      slow_means_switched_ = switches_ - before >= kSlowYieldsPerCheck / 2;
      slow_yields_ = 0;
    }
    crowded_ = slow && slow_means_switched_;
    current_.Add(took, crowded_);
  }

  // For a round of polls that found nothing.
  void NotePolls(Time start, Time end) {
    if (end >= period_end_) {
      previous_ = end < period_end_ + kSharedCorePeriod ? current_ : Period();
      current_ = {};
      period_end_ = end + kSharedCorePeriod;
    }
    current_.Add(end - start, end - start > kPreemptedPoll);
  }

 private:
  struct Period {
    void Add(Clock::duration time, bool is_lost) {
      waited += time;
      if (is_lost) lost += time;
    }

    Clock::duration waited{};
    Clock::duration lost{};
  };

  int64_t switches_ = 0;
  int slow_yields_ = 0;
  bool slow_means_switched_ = true;
  bool crowded_ = false;
  Time period_end_{};
  Period current_;
  Period previous_;
};

}  // namespace plait::core

// Pauses between tries at something that cannot be waited for, such as a file or a closed port.
#pragma once

#include <algorithm>
#include <thread>

#include "core/os/clock.h"
#include "core/settings/settings.h"

namespace plait::core {

class Backoff {
 public:
  explicit Backoff(Time deadline) : deadline_(deadline) {}

  // False, without a pause, once the deadline has passed.
  bool Pause() {
    const Time now = Clock::now();
    if (now >= deadline_) return false;
    std::this_thread::sleep_until(std::min(now + pause_, deadline_));
    pause_ = std::min(pause_ * 3 / 2, kMaxBackoff);
    return true;
  }

 private:
  Time deadline_;
  Clock::duration pause_ = kMinBackoff;
};

}  // namespace plait::core

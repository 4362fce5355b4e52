// A descriptor that becomes readable after a delay.
#pragma once

#include <sys/timerfd.h>

#include <chrono>

#include "plugins/boundary/file.h"

namespace plait::plugin {

class Timer {
 public:
  // Also forgets an earlier expiry. The delay is under a second, and zero means never.
  void Set(std::chrono::nanoseconds delay) const {
    const itimerspec when{.it_value = {0, delay.count()}};
    timerfd_settime(file_.get(), 0, &when, nullptr);
  }
  int descriptor() const { return file_.get(); }

 private:
  File file_{timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "a timer"};
};

}  // namespace plait::plugin

// A lock, and a way to wait for a change in the state that it guards.
#pragma once

#include <condition_variable>
#include <functional>

#include "core/os/clock.h"
#include "plait/mutex.hpp"

namespace plait::core {

struct Monitor {
  // May also return for no reason.
  void AwaitChange(MutexLock& lock, Time deadline) {
    // The standard library would overflow as it converts kNever from Plait's clock to its own.
    if (deadline == kNever) return changed.wait(lock);
    changed.wait_until(lock, deadline);
  }
  // Waits until `done` holds, and calls it with the lock held. False if the deadline came first.
  bool Await(MutexLock& lock, Time deadline, const std::function<bool()>& done) {
    for (; !done(); AwaitChange(lock, deadline)) {
      if (Clock::now() >= deadline) return false;
    }
    return true;
  }

  Mutex mutex;
  std::condition_variable changed;
};

}  // namespace plait::core

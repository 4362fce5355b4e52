// The threads that sleep on a group. Thread-safe.
#pragma once

#include <atomic>
#include <vector>

#include "core/os/descriptor.h"
#include "plait/mutex.hpp"

namespace plait::core {

// A thread adds itself, looks once more for what it awaits, sleeps, and removes itself. Whoever
// changes anything calls Wake afterwards. That is safe if both sides hold one lock in between, or
// if the change is a sequentially consistent store.
class Sleepers {
 public:
  void Add(const Doorbell& bell) {
    const MutexLock lock(mutex_);
    bells_.push_back(&bell);
    any_ = true;
  }
  void Remove(const Doorbell& bell) {
    const MutexLock lock(mutex_);
    std::erase(bells_, &bell);
    any_ = !bells_.empty();
  }
  void Wake() {
    if (!any_) return;
    const MutexLock lock(mutex_);
    for (const Doorbell* bell : bells_) bell->Ring();
    bells_.clear();
    any_ = false;
  }

 private:
  std::atomic<bool> any_ = false;
  Mutex mutex_;
  std::vector<const Doorbell*> bells_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::core

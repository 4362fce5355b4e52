// What the waiting threads and the background thread see of a group. Thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "core/os/clock.h"
#include "core/os/descriptor.h"
#include "plait/mutex.hpp"

namespace plait::core {

// The threads that sleep on a group.
//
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

// A sleep ends at `until`, or when one of the descriptors is readable.
struct WaitSet {
  static constexpr int kDescriptors = 4;

  Time until;
  std::array<int, kDescriptors> descriptors{-1, -1, -1, -1};
};

class ProgressSource : public std::enable_shared_from_this<ProgressSource> {
 public:
  explicit ProgressSource(std::chrono::microseconds spin_time) : spin(spin_time) {}

  // Does a bounded amount of work, and returns whether anything happened. `now` may lag a little.
  virtual bool Advance(Time now) = 0;
  // For a thread that is among the sleepers. Nothing if Advance may have work already.
  virtual std::optional<WaitSet> PrepareToSleep() = 0;
  // Polls a plugin that needs it even with no task, if the group is idle. May add `bell` to the
  // sleepers.
  virtual WaitSet IdleProgress(const Doorbell& bell) = 0;
  virtual bool has_work() const = 0;
  virtual bool closed() const = 0;
  virtual void CloseAtExit() = 0;

  const std::chrono::microseconds spin;  // How long a waiting thread polls before it sleeps.
  Sleepers sleepers;
  // The background thread leaves a source to the threads that wait on it.
  std::atomic<int> waiters = 0;
  // It also leaves it alone until then.
  std::atomic<Time> burst_ends{};
  std::atomic<bool> active = false;  // It is on the background thread's list.

 protected:
  ~ProgressSource() = default;
};

}  // namespace plait::core

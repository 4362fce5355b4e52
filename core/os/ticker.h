// A thread that runs a function now and then. Thread-safe.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <thread>
#include <utility>

#include "core/os/process.h"
#include "plait/mutex.hpp"

namespace plait::core {

class Ticker {
 public:
  // Returns the pause before its next call.
  using Tick = std::function<std::chrono::nanoseconds()>;

  ~Ticker() { Stop(); }

  void Start(const char* name, Tick tick) {
    const MutexLock lock(mutex_);
    thread_ = StartThread(name, [this, tick = std::move(tick)] {
      while (Pause(tick())) {
      }
    });
  }
  // Cuts the pause short.
  void Wake() {
    const MutexLock lock(mutex_);
    woken_ = true;
    changed_.notify_one();
  }
  // Waits for the call in progress.
  void Stop() {
    MutexLock lock(mutex_);
    stopping_ = true;
    changed_.notify_one();
    std::thread thread = std::move(thread_);
    lock.unlock();
    if (thread.joinable()) thread.join();
  }

 private:
  bool Pause(std::chrono::nanoseconds pause) {
    MutexLock lock(mutex_);
    if (!woken_ && !stopping_) changed_.wait_for(lock, pause);
    woken_ = false;
    return !stopping_;
  }

  Mutex mutex_;
  std::condition_variable changed_;
  std::thread thread_ PLAIT_GUARDED_BY(mutex_);
  bool woken_ PLAIT_GUARDED_BY(mutex_) = false;
  bool stopping_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait::core
